"""hwloc descriptions in the shape of real machines. Bus numbers are made up."""

from dataclasses import dataclass, field


@dataclass
class Machine:
    """Each package has NUMA domains, each domain host bridges, and each of those GPUs and NICs."""

    packages: int
    domains: int
    cores: int  # of a domain
    bridges: list  # (GPUs, NICs) on each; several devices sit behind a PCIe switch
    threads: int = 1
    gpus: list = field(default_factory=list)
    nics: list = field(default_factory=list)
    local_cpus: list = field(default_factory=list)  # of each GPU

    def xml(self):
        self.gpus, self.nics, self.local_cpus = [], [], []
        self._bus = self._index = 0
        packages = ""
        for package in range(self.packages):
            domains = range(package * self.domains, (package + 1) * self.domains)
            inside = "".join(self._domain(domain) for domain in domains)
            packages += self._part("Package", package, domains, self._cpus(domains), inside)
        every = range(self.packages * self.domains)
        root = self._part("Machine", 0, every, self._cpus(every), packages)
        return (
            '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE topology SYSTEM "hwloc2.dtd">\n'
            f'<topology version="2.0">\n{root}</topology>\n'
        )

    def _threads(self, core):
        cores = self.packages * self.domains * self.cores
        return [core + thread * cores for thread in range(self.threads)]

    def _cpus(self, domains):
        cores = range(domains[0] * self.cores, (domains[-1] + 1) * self.cores)
        return [cpu for core in cores for cpu in self._threads(core)]

    def _object(self, kind, attributes, inside=""):
        self._index += 1
        return f'<object type="{kind}" gp_index="{self._index}" {attributes}>\n{inside}</object>\n'

    def _part(self, kind, index, domains, cpus, inside=""):
        sets = f'cpuset="{mask(cpus)}" nodeset="{mask(domains)}"'
        complete = " ".join(f"complete_{each}" for each in sets.split())
        return self._object(kind, f'os_index="{index}" {sets} {complete}', inside)

    def _domain(self, domain):
        cpus = self._cpus([domain])
        inside = self._part("NUMANode", domain, [domain], cpus)
        for core in range(domain * self.cores, (domain + 1) * self.cores):
            threads = "".join(self._part("PU", pu, [domain], [pu]) for pu in self._threads(core))
            inside += self._part("Core", core, [domain], self._threads(core), threads)
        for gpus, nics in self.bridges:
            inside += self._host_bridge(gpus, nics)
            self.local_cpus += [set(cpus)] * gpus
        return self._part("Group", domain, [domain], cpus, inside)

    def _next_bus(self):
        self._bus += 1
        return f"0000:{self._bus:02x}:00.0"

    def _port(self, inside):
        attributes = (
            f'bridge_type="1-1" depth="1" bridge_pci="0000:[00-ff]" pci_busid="{self._next_bus()}" '
            'pci_type="0604 [0000:0000] [0000:0000] 00"'
        )
        return self._object("Bridge", attributes, inside)

    def _device(self, found, pci_type):
        found.append(self._next_bus())
        attributes = f'pci_busid="{found[-1]}" pci_type="{pci_type} [0000:0000] 00"'
        return self._port(self._object("PCIDev", attributes))

    def _host_bridge(self, gpus, nics):
        ports = [self._device(self.nics, "0200 [1d0f:efa1]") for _ in range(nics)]
        ports += [self._device(self.gpus, "0302 [10de:2330]") for _ in range(gpus)]
        inside = self._port("".join(ports)) if len(ports) > 1 else ports[0]
        return self._object(
            "Bridge", 'bridge_type="0-1" depth="0" bridge_pci="0000:[00-ff]"', inside
        )


def mask(bits):
    value = sum(1 << bit for bit in bits)
    words = range((value.bit_length() + 31) // 32)
    return ",".join(f"0x{value >> 32 * word & 0xFFFFFFFF:08x}" for word in reversed(words))


ALPS = Machine(packages=4, domains=1, cores=72, bridges=[(0, 1), (1, 0)])
PERLMUTTER = Machine(packages=1, domains=4, cores=16, bridges=[(1, 0), (0, 1)], threads=2)
P4D = Machine(packages=2, domains=1, cores=24, bridges=[(2, 1)] * 2, threads=2)
P5 = Machine(packages=2, domains=1, cores=48, bridges=[(1, 4)] * 4, threads=2)
P5EN = Machine(packages=2, domains=1, cores=48, bridges=[(2, 4)] * 2, threads=2)
