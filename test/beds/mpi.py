"""The MPI libraries that have an mpi4py, and the settings with which tests run them."""

from dataclasses import dataclass

import pytest

from . import ROOT, program, python


@dataclass(frozen=True)
class MPI:
    name: str
    bed: str
    on_nodes: dict  # variables for the machines of beds.network
    on_loopback: dict  # what to add in order to keep its traffic to this machine

    def __str__(self):
        return self.name

    @property
    def python(self):
        return python(self.bed)

    @property
    def launcher(self):
        """Its own mpirun."""
        path = program("mpirun.openmpi") if self is DEBIAN_OPEN_MPI else program("mpirun", self.bed)
        return [path] if self is MPICH else [path, "--allow-run-as-root", "--oversubscribe"]

    @property
    def env(self):
        return self.on_nodes | self.on_loopback

    @property
    def suite(self):
        """The source of its mpi4py, which has the tests."""
        if not (path := ROOT / self.bed / "mpi4py-suite").exists():
            pytest.skip(f"mpi4py's tests are missing from the test bed {self.bed!r}: run `make testbeds`")
        return path


def _open_mpi(name, shared_memory):
    # Looking for fast networks takes each rank over a second.
    transports = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": f"self,{shared_memory},tcp", "OMPI_MCA_osc": "^ucx"}
    transports["UCX_MEM_EVENTS"] = "no"
    routes = {"OMPI_MCA_reachable": "weighted"}  # or 5 finds none to its own host, also under mpirun
    return MPI(name, name, transports | routes, {"OMPI_MCA_btl_tcp_if_include": "lo"})


MPICH = MPI("mpich", "torch", {}, {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"})
OPEN_MPI_4, OPEN_MPI_5 = OPEN_MPIS = _open_mpi("openmpi4", "vader"), _open_mpi("openmpi5", "sm")
DEBIAN_OPEN_MPI = _open_mpi("openmpi4-debian", "vader")
MPIS = MPICH, *OPEN_MPIS
