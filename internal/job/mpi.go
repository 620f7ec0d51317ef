package job

// An MPIWorld says where the ranks of one MPI_COMM_WORLD run. They are a role's, from one start of them all to the next.
type MPIWorld struct {
	Number int // from 1; no other world of the job has it
	Blocks []MPIBlock
	Apps   []App `json:",omitempty"` // without their commands
}

// An MPIBlock is consecutive ranks on one host.
type MPIBlock struct {
	Count      int
	Host       string
	HostNumber int // the same in every world of the job
}

// Size is the number of the world's ranks.
func (w MPIWorld) Size() (size int) {
	for _, block := range w.Blocks {
		size += block.Count
	}
	return size
}

// BlockOf returns the block that holds a rank, if one does.
func (w MPIWorld) BlockOf(rank int) (MPIBlock, bool) {
	for _, block := range w.Blocks {
		if 0 <= rank && rank < block.Count {
			return block, true
		}
		rank -= block.Count
	}
	return MPIBlock{}, false
}

// RanksOn lists the ranks on a host.
func (w MPIWorld) RanksOn(hostNumber int) (ranks RankSet) {
	first := 0
	for _, block := range w.Blocks {
		if block.HostNumber == hostNumber {
			ranks = append(ranks, Share{First: first, Count: block.Count}.Ranks()...)
		}
		first += block.Count
	}
	return ranks
}

// MPIRanks is some ranks of a world or, with none listed, all of them.
type MPIRanks struct {
	World int
	Ranks RankSet `json:",omitempty"`
}
