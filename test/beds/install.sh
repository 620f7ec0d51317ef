#!/usr/bin/env bash
# Installs the outside software that the tests run against: Debian's packages (as root) and conda-forge
# environments under $MUSTER_TESTBEDS. What is already there is left alone.
#
#   install.sh          everything that `make test` can use
#   install.sh peers    also the peers that only the benchmarks need
set -euo pipefail

beds=${MUSTER_TESTBEDS:-$HOME/.cache/muster-testbeds}

debian() {
	local missing=()
	for package; do
		dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
	done
	((${#missing[@]})) || return 0
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# conda NAME PACKAGE... makes the environment NAME, and makes it anew when its packages change.
conda() {
	local prefix=$beds/$1
	shift
	[[ $(cat "$prefix/.packages" 2>/dev/null) == "$*" ]] && return
	echo "installing $prefix"
	rm -rf "$prefix"
	micromamba create -q -y -p "$prefix" -c conda-forge "$@" >/dev/null
	echo "$*" >"$prefix/.packages"
}

# pypi NAME REQUIREMENT... adds what conda-forge lacks to the environment NAME. Beware of what depends on torch:
# unless the environment has that already, its build on PyPI brings gigabytes of CUDA.
pypi() {
	local prefix=$beds/$1
	shift
	[[ $(cat "$prefix/.requirements" 2>/dev/null) == "$*" ]] && return
	echo "installing $* in $prefix"
	"$prefix/bin/python" -m pip install -q --no-cache-dir --only-binary :all: --root-user-action ignore "$@"
	echo "$*" >"$prefix/.requirements"
}

# models adds, on top of the torch environment, what the GPT-2 examples need, the transformers library to check them
# against, and the model.
models() {
	local prefix=$beds/models
	[[ -e $prefix/.ready ]] && return
	echo "installing $prefix"
	"$beds/torch/bin/python" -m venv --clear --system-site-packages "$prefix"
	"$prefix/bin/pip" install --quiet transformers safetensors 'tokenizers<1' huggingface_hub
	"$prefix/bin/hf" download --quiet distilbert/distilgpt2 --local-dir "$prefix/distilgpt2" \
		config.json tokenizer.json model.safetensors >/dev/null
	touch "$prefix/.ready"
}

# mpi4py_suite NAME unpacks, as mpi4py-suite in the environment NAME, the source package of the mpi4py that is there.
mpi4py_suite() {
	local prefix=$beds/$1 version
	[[ -e $prefix/mpi4py-suite ]] && return
	version=$("$prefix/bin/python" -c 'import mpi4py; print(mpi4py.__version__)')
	local source=$beds/mpi4py-$version
	if [[ ! -e $source/.ready ]]; then
		echo "installing $source"
		"$prefix/bin/python" -m pip download -q --no-cache-dir --no-deps --no-binary mpi4py -d "$source" "mpi4py==$version"
		tar -xf "$source"/*.tar.gz -C "$source" --strip-components 1
		touch "$source/.ready"
	fi
	ln -sfn "$source" "$prefix/mpi4py-suite"
}

command -v micromamba >/dev/null || {
	echo "install.sh: micromamba is needed: https://mamba.readthedocs.io" >&2
	exit 1
}

debian mpich libmpich-dev openmpi-bin libopenmpi-dev slurmd slurmctld slurm-client munge \
	openssh-server openssh-client tcsh fish iproute2 nftables qemu-user gcc g++ libc6-dev binutils util-linux procps

conda torch python=3.13 pytorch-cpu=2.14 numpy scikit-learn mpich=5 mpi4py cloudpickle ipykernel pyzmq
pypi torch expecttest
models
pypi models fastapi uvicorn httpx accelerate==1.16.0 lightning==2.6.6
# DeepSpeed is kept apart, since the other trainers import it where they find it.
[[ -e $beds/deepspeed/.requirements ]] || "$beds/torch/bin/python" -m venv --clear --system-site-packages "$beds/deepspeed"
pypi deepspeed --no-binary=deepspeed deepspeed==0.20.4
conda openmpi5 openmpi=5 mpi4py numpy cloudpickle pyzmq
# Open MPI 4.1 twice: with its own PMIx 3, and Debian's with PMIx 4, which PyPI's mpi4py loads.
conda openmpi4 python=3.12 pip openmpi=4.1 numpy cloudpickle
conda openmpi4-debian python=3.12 pip numpy cloudpickle
for bed in openmpi4 openmpi4-debian; do pypi $bed mpi4py; done
for bed in torch openmpi5 openmpi4; do mpi4py_suite $bed; done
conda torch-old pytorch-cpu=2.10 numpy cloudpickle
pypi torch-old expecttest
conda lint golangci-lint=2.12
conda kubernetes kubernetes-server kubernetes-client etcd
# MindSpore has no build for a newer Python. This torch shares its large files with torch-old.
conda frameworks python=3.12 pip 'pytorch=2.10=cpu_mkl*' accelerate=1.13 numpy scipy cloudpickle
pypi frameworks paddlepaddle==3.3.1 mindspore==2.10.0 jax==0.10.2 jaxlib==0.10.2
# The newest releases. conda-forge lags, so this torch is PyPI's: 5 GB with CUDA and NCCL, which `make test-gpu` uses.
conda newest python=3.13 pip
pypi newest torch==2.16.0 jax==0.12.2 jaxlib==0.12.2 numpy cloudpickle

if [[ ${1:-} == peers ]]; then
	conda peers ray-core ipyparallel mpich=5 mpi4py numpy cloudpickle matplotlib-base
fi
