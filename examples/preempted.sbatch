#!/bin/sh
#SBATCH --nodes=2 --ntasks-per-node=1
#SBATCH --requeue --output=train.log --open-mode=append
srun muster run examples/train_preempted.py
status=$?
# Slurm may not requeue a job that ends by itself within the partition's GraceTime. scancel ends this shell too.
[ $status != 143 ] || scontrol requeue "$SLURM_JOB_ID"
exit $status
