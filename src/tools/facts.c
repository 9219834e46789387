/* SPDX-License-Identifier: MIT */
#include "tools/facts.h"
#include "tools/launcher.h"
#include "tools/print.h"
#include "tools/processes.h"
#include "topo/topo.h"
#include "util/arith.h"
#include "util/names.h"
#include <glob.h>
#include <gnu/libc-version.h>
#include <inttypes.h>
#include <json.h>
#include <rdma/fabric.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

enum {
	CLASS_NETWORK = 2,
	CLASS_DISPLAY = 3,
	CLASS_INFINIBAND = 0x0c06,
};

/* Prints the first line that starts so, of each file that matches. */
static void files_print(const char *pattern, const char *start)
{
	glob_t found = {0};

	glob(pattern, GLOB_BRACE, NULL, &found);
	for (size_t i = 0; i < found.gl_pathc; i++) {
		FILE *file = fopen(found.gl_pathv[i], "re");
		char line[512];

		if (!file)
			continue;
		while (fgets(line, sizeof(line), file)) {
			if (strncmp(line, start, strlen(start)) != 0)
				continue;
			for (char *tab = line; (tab = strchr(tab, '\t'));)
				*tab = ' ';
			print_text(found.gl_pathv[i], "%.*s", (int)strcspn(line, "\n"), line);
			break;
		}
		fclose(file);
	}
	globfree(&found);
}

void facts_versions(void)
{
	print_text("ferry", "%s", ferry_version());
	print_text("compiler", "%s", __VERSION__);
	print_bool("built_with_cuda", HAVE_CUDA);
	print_text("libfabric_headers", "%d.%d", FI_MAJOR_VERSION, FI_MINOR_VERSION);
	print_text("mpi", "%s", processes_mpi());
	print_text("hwloc_headers", "%s", HWLOC_VERSION);
	print_text("json-c", "%s", json_c_version());
	print_text("glibc", "%s", gnu_get_libc_version());
	files_print("/proc/driver/nvidia/version", "");
	files_print("/sys/module/{nvidia*,nv_peer_mem,gdrdrv,efa*,cxi*,mlx5*}/version", "");
	files_print("/sys/class/infiniband/*/fw_ver", "");
}

void facts_machine(void)
{
	const time_t now = time(NULL);
	struct utsname names = {0};
	char date[32] = "";

	uname(&names);
	strftime(date, sizeof(date), "%FT%TZ", gmtime(&now));
	print_text("time", "%s", date);
	print_text("host", "%s", names.nodename);
	print_text("kernel", "%s %s %s", names.sysname, names.release, names.machine);
	files_print("/etc/os-release", "PRETTY_NAME=");
	files_print("/sys/class/dmi/id/{sys_vendor,product_name}", "");
	files_print("/proc/cpuinfo", "model name");
	files_print("/proc/meminfo", "MemTotal:");
	files_print("/proc/meminfo", "MemAvailable:");
	files_print("/proc/meminfo", "HugePages_Free:");
	files_print("/proc/loadavg", "");
	files_print("/proc/driver/nvidia/gpus/*/information", "Model:");
	print_text("launcher", "%s", OR_DEFAULT(launcher.name, "none"));
	print_number("processes", launcher.processes);
}

void facts_limits(void)
{
	static const struct {
		const char *name;
		int resource;
	} limits[] = {
		{"locked_bytes", RLIMIT_MEMLOCK}, {"open_files", RLIMIT_NOFILE},
		{"threads", RLIMIT_NPROC},	  {"address_space_bytes", RLIMIT_AS},
		{"stack_bytes", RLIMIT_STACK},	  {"file_bytes", RLIMIT_FSIZE},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(limits); i++) {
		struct rlimit limit = {0};

		getrlimit(limits[i].resource, &limit);
		if (limit.rlim_cur == RLIM_INFINITY)
			print_text(limits[i].name, "unlimited");
		else
			print_text(limits[i].name, "%ju", (uintmax_t)limit.rlim_cur);
	}
	files_print("/proc/self/status", "Cpus_allowed_list:");
	files_print("/proc/self/status", "Mems_allowed_list:");
	files_print("/sys/fs/cgroup/{cpu,memory,pids}.max", "");
	files_print("/proc/sys/vm/max_map_count", "");
}

/* Launchers keep keys among their variables, so those get narrow prefixes, or whole names. */
static bool is_relevant(const char *entry)
{
	static const char prefixes[] =
		"FERRY_,FI_,OFI_,CXI_,SLINGSHOT_,EFA_,RDMAV_,IBV_,MLX5_,HWLOC_,NCCL_,CUDA_,"
		"NVIDIA_VISIBLE_DEVICES=,LD_LIBRARY_PATH=,LD_PRELOAD=,RANK=,WORLD_SIZE=,"
		"LOCAL_RANK=,LOCAL_WORLD_SIZE=,MASTER_ADDR=,MASTER_PORT=,OMPI_COMM_WORLD_,"
		"PMI_RANK=,PMI_SIZE=,PMIX_RANK=,PALS_RANKID=,SLURM_PROCID=,SLURM_STEP_,SLURM_CPU,"
		"SLURM_GPU,SLURM_NETWORK=,SLURM_MPI_TYPE=";

	return names_match(prefixes, entry);
}

static bool may_be_secret(const char *entry, size_t name_length)
{
	static const char *const words[] = {"KEY",  "TOKEN", "SECRET", "PASS",	 "PWD", "AUTH",
					    "CRED", "JWT",   "UUID",   "COOKIE", "VNI"};
	const char *value = entry + name_length;

	for (size_t i = 0; i < ARRAY_LENGTH(words); i++) {
		const char *word = strcasestr(entry, words[i]);

		if (word && word < value)
			return true;
	}
	/* A URL may hold a password or a signature. */
	return strstr(value, "://");
}

void facts_variables(void)
{
	for (char **entry = environ; *entry; entry++) {
		const size_t name_length = strcspn(*entry, "=");

		if (!is_relevant(*entry))
			continue;
		if (may_be_secret(*entry, name_length))
			print_text("variable", "%.*s is set; its value is left out",
				   (int)name_length, *entry);
		else
			print_text("variable", "%s", *entry);
	}
}

static void cpus_print(hwloc_const_bitmap_t cpus)
{
	char text[512];

	hwloc_bitmap_list_snprintf(text, sizeof(text), cpus);
	print_text("cpus", "%s", text);
}

static void bus_id_print(const char *key, const struct hwloc_pcidev_attr_s *a)
{
	print_text(key, "%04x:%02x:%02x.%x", a->domain, a->bus, a->dev, a->func);
}

static void pci_print(hwloc_topology_t topo, hwloc_obj_t pci)
{
	const struct hwloc_pcidev_attr_s *a = &pci->attr->pcidev;

	print_record("pci device");
	bus_id_print("bus_id", a);
	print_text("id", "%04x:%04x, of class %04x", a->vendor_id, a->device_id, a->class_id);
	if (a->linkspeed > 0)
		print_text("link_gb_per_s", "%.1f", a->linkspeed);
	for (hwloc_obj_t os = pci->io_first_child; os; os = os->next_sibling)
		print_text("name", "%s", OR_DEFAULT(os->name, ""));
	for (hwloc_obj_t up = pci->parent; up->type == HWLOC_OBJ_BRIDGE; up = up->parent)
		if (up->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI)
			bus_id_print("behind", &up->attr->bridge.upstream.pci);
	cpus_print(hwloc_get_non_io_ancestor_obj(topo, pci)->cpuset);
	print_close();
}

/* Not hwloc's own export, which has serial numbers and hardware addresses. */
void facts_topology(const struct settings *s)
{
	hwloc_topology_t topo;
	hwloc_obj_t at = NULL;

	if (topo_open(s->text[SET_TOPO_FILE], &topo)) {
		print_text("problem", "%s", ferry_last_error());
		return;
	}
	print_number("packages", hwloc_get_nbobjs_by_type(topo, HWLOC_OBJ_PACKAGE));
	print_number("cores", hwloc_get_nbobjs_by_type(topo, HWLOC_OBJ_CORE));
	cpus_print(hwloc_topology_get_topology_cpuset(topo));
	while ((at = hwloc_get_next_obj_by_type(topo, HWLOC_OBJ_NUMANODE, at))) {
		print_record("numa node");
		print_number("index", at->os_index);
		print_number("bytes", (double)at->attr->numanode.local_memory);
		cpus_print(at->cpuset);
		print_close();
	}
	while ((at = hwloc_get_next_pcidev(topo, at))) {
		const unsigned class = at->attr->pcidev.class_id;

		if (class >> 8 == CLASS_NETWORK || class >> 8 == CLASS_DISPLAY ||
		    class == CLASS_INFINIBAND)
			pci_print(topo, at);
	}
	topo_close(topo);
}
