// NCCL's settings that can make it refuse to start. A `static` marks one that NCCL reads once in a process.
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <strings.h>

#include <sstream>

#include "communicator.h"

namespace emu::nccl {

// The filter lists prefixes. A leading ^ inverts it, and a = after that asks for whole names.
static bool passes_filter(std::string_view name, std::string filter) {
  bool inverted = filter.starts_with('^'), exact = filter[inverted] == '=', listed = false;
  std::istringstream entries(filter.substr(inverted + exact));
  for (std::string entry; getline(entries, entry, ',');) {
    entry = entry.substr(0, entry.find(':'));
    listed |= !entry.empty() && (exact ? name == entry : name.starts_with(entry));
  }
  return listed != inverted;
}

static bool is_usable(const ifaddrs& interface) {
  if (!interface.ifa_addr || !(interface.ifa_flags & IFF_RUNNING)) return false;
  int family = interface.ifa_addr->sa_family;
  return family == AF_INET || (family == AF_INET6 && !(interface.ifa_flags & IFF_LOOPBACK));
}

static bool has_interface(std::string filter) {
  if (filter.size() < 2) return true;  // NCCL then chooses one itself, and loopback will do
  ifaddrs* all;
  if (getifaddrs(&all)) return false;
  bool found = false;
  for (ifaddrs* each = all; each; each = each->ifa_next)
    found |= is_usable(*each) && passes_filter(each->ifa_name, filter);
  return freeifaddrs(all), found;
}

// A failure lasts as long as the process.
ncclResult_t check_interface() {
  static ncclResult_t result = has_interface(getenv("NCCL_SOCKET_IFNAME") ?: "")
                                   ? ncclSuccess
                                   : report(ncclInvalidUsage, "Bootstrap : no socket interface found");
  return result;
}

// The emulated machine has no InfiniBand and no plug-in.
ncclResult_t check_network(const char* configured) {
  const char* name = getenv("NCCL_NET") ?: configured;
  if (!name || !strcasecmp(name, "Socket")) return ncclSuccess;
  return report(ncclInvalidUsage, "Failed to initialize any NET plugin");
}

size_t host_hash() {
  static size_t hash = getenv("NCCL_HOSTID") ? std::hash<std::string_view>()(getenv("NCCL_HOSTID")) : 0;
  return hash;
}

ncclResult_t check_shared_gpu(const Communicator& comm, int rank, int other) {
  static bool allowed = setting("NCCL_MULTI_RANK_GPU_ENABLE", 0);
  Member &one = comm.member(rank), &another = comm.member(other);
  if (one.host != another.host || one.gpu != another.gpu) return ncclSuccess;
  if (NCCL_VERSION_CODE < NCCL_VERSION(2, 30, 0))
    return report(ncclInvalidUsage, "Duplicate GPU detected : rank " + std::to_string(rank) + " and rank " +
                                        std::to_string(other) + " both on CUDA device " + std::to_string(one.gpu));
  if (allowed) return ncclSuccess;
  return report(ncclInvalidUsage, "Multiple Ranks are using the same GPU/Partition. "
                                  "Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration.");
}

}  // namespace emu::nccl
