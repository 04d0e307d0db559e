/* Devices, ports, protection domains, regions and address handles. */
#include "device.h"

#include <sys/eventfd.h>
#include <sys/mman.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
Counts counts;

static Mr *regions[BUCKETS];
static struct ibv_device cards[CARDS] = {
    {.node_type = IBV_NODE_CA, .name = "mlx5_0", .dev_name = "uverbs0"},
    {.node_type = IBV_NODE_CA, .name = "mlx5_1", .dev_name = "uverbs1"},
};

void stand_in_counts(Counts *out) { LOCKED; *out = counts; }
int card_of(struct ibv_context *context) { return context->device - cards; }

struct ibv_device **ibv_get_device_list(int *count)
{
    struct ibv_device **list = calloc(CARDS + 1, sizeof *list);
    for (int i = 0; i < CARDS; i++) list[i] = &cards[i];
    if (count) *count = CARDS;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
bool mlx5dv_is_supported(struct ibv_device *device) { return device >= cards && device < cards + CARDS; }
int ibv_fork_init(void) { return 0; }
enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

/* A host without write-combining, as in many virtual machines, has only plain doorbells. */
bool combines_writes(void) { return !getenv("STAND_IN_NO_WRITE_COMBINING"); }

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
    if (!combines_writes()) return refuse(EOPNOTSUPP);
    if (attr->comp_mask) return refuse(EINVAL);
    struct ibv_td *td = malloc(sizeof *td);
    td->context = context;
    return td;
}

static int dealloc_td(struct ibv_td *td) { return free(td), 0; }

static struct ibv_pd *alloc_parent(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr)
{
    LOCKED;
    if (!attr->pd || attr->comp_mask) return refuse(EINVAL);
    Pd *pd = (Pd *)ibv_alloc_pd(context);
    pd->parent = (Pd *)attr->pd;
    pd->parent->users++;
    return &pd->verbs;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    LOCKED;
    if (!join_fabric()) return NULL;
    struct verbs_context *extended = calloc(1, sizeof *extended);
    extended->sz = sizeof *extended;
    extended->alloc_td = alloc_td;
    extended->dealloc_td = dealloc_td;
    extended->alloc_parent_domain = alloc_parent;
    extended->context = (struct ibv_context){
        .device = device, .ops = provider, .cmd_fd = -1, .async_fd = eventfd(0, EFD_CLOEXEC),
        .num_comp_vectors = 1, .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
    return &extended->context;
}

int ibv_close_device(struct ibv_context *context)
{
    close(context->async_fd);
    free(verbs_get_ctx(context));
    return 0;
}

/* Ports never go down, and broken queue pairs show in their completions. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    (void)context, (void)event;
    return errno = EAGAIN, -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) { (void)event; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){
        .fw_ver = "stand-in", .node_guid = htobe64(this_host << 8 | card_of(context)),
        .vendor_id = 0x02c9, .vendor_part_id = 4123, .max_mr_size = UINT64_MAX,
        .page_size_cap = ~(uint64_t)(PAGE - 1), .max_qp = 1 << 17, .max_qp_wr = MAX_QUEUE,
        .max_sge = MAX_SGE, .max_sge_rd = MAX_SGE, .max_cq = 1 << 24, .max_cqe = (1 << 22) - 1,
        .max_mr = 1 << 24, .max_pd = 1 << 23, .max_qp_rd_atom = MAX_READS,
        .max_qp_init_rd_atom = MAX_READS, .max_res_rd_atom = 1 << 21, .atomic_cap = IBV_ATOMIC_HCA,
        .max_ah = INT32_MAX, .max_srq = 1 << 23, .max_srq_wr = MAX_QUEUE - 1,
        .max_srq_sge = MAX_SGE, .max_pkeys = 1, .phys_port_cnt = 1,
    };
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
    bool roce = card_of(context) == ROCE;
    struct ibv_port_attr attr = {
        .state = IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = 1, .max_msg_sz = 1 << 30, .pkey_tbl_len = 1, .lid = roce ? 0 : this_host,
        .active_width = 2, .active_speed = 32, .phys_state = 5,
        .link_layer = roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = roce ? IBV_QPF_GRH_REQUIRED : 0,
    };
    if (port != 1) return EINVAL;
    memcpy(out, &attr, offsetof(struct ibv_port_attr, port_cap_flags2));
    return 0;
}

/* The last two bytes name the host. A RoCE address lies in 127.0.0.0/8. */
union ibv_gid gid_of(Place place)
{
    union ibv_gid link_local = {.raw = {0xfe, 0x80}}, mapped = {.raw = {[10] = 0xff, 0xff, 127, 1}};
    union ibv_gid gid = place.card == ROCE ? mapped : link_local;
    gid.raw[14] = place.host >> 8;
    gid.raw[15] = place.host;
    return gid;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    if (port != 1 || index) return errno = EINVAL, -1;
    *gid = gid_of((Place){this_host, card_of(context)});
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    bool roce = card_of(context) == ROCE;
    if (flags || size < sizeof *entry) return EINVAL;
    *entry = (struct ibv_gid_entry){
        .port_num = 1, .gid_type = roce ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB, .ndev_ifindex = roce,
    };
    return ibv_query_gid(context, port, index, &entry->gid) ? EINVAL : 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room,
                             uint32_t flags, size_t size)
{
    return room && !_ibv_query_gid_ex(context, 1, 0, entries, flags, size) ? 1 : -EINVAL;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    (void)context;
    if (port != 1 || index) return errno = EINVAL, -1;
    *pkey = 0xffff;
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    Pd *pd = calloc(1, sizeof *pd);
    pd->verbs.context = context;
    return &pd->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *verbs)
{
    LOCKED;
    Pd *pd = (Pd *)verbs;
    if (pd->users) FATAL("a protection domain is freed while in use");
    if (pd->parent) pd->parent->users--;
    free(pd);
    return 0;
}

static uint64_t pinned, lock_limit = UINT64_MAX;

/* Lets regions lock only this many bytes more than they do now. */
void stand_in_limit_locking(uint64_t bytes) { LOCKED; lock_limit = pinned + bytes; }

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t len, uint64_t iova,
                                unsigned access)
{
    unsigned writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    bool writable = access & IBV_ACCESS_LOCAL_WRITE;
    if (!len || iova != (uintptr_t)address || (access & writes && !writable)) return refuse(EINVAL);
    size_t skew = (uintptr_t)address % getpagesize();
    if (madvise((char *)address - skew, len + skew, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ))
        return add_peer_memory(pd, iova, len, access);
    return add_region(pd, iova, len, access, address);
}

/* If `bytes` is not the address itself, it is in a mapping that the region takes over. */
struct ibv_mr *add_region(struct ibv_pd *pd, uintptr_t address, size_t len, unsigned access, char *bytes)
{
    static uint32_t serial;
    LOCKED;
    if (pinned + len > lock_limit) return refuse(ENOMEM);
    pinned += len;
    Mr *mr = calloc(1, sizeof *mr);
    uint32_t key = (uint32_t)(this_host << 16) + ++serial;
    *mr = (Mr){{pd->context, pd, (void *)address, len, 0, key, key}, regions[key % BUCKETS], real_pd(pd), access, bytes};
    regions[key % BUCKETS] = mr;
    mr->pd->users++;
    counts.regions++;
    return &mr->verbs;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t len, int access)
{
    return ibv_reg_mr_iova2(pd, address, len, (uintptr_t)address, access);
}

int ibv_dereg_mr(struct ibv_mr *verbs)
{
    LOCKED;
    Mr *mr = (Mr *)verbs, **link = &regions[verbs->lkey % BUCKETS];
    while (*link != mr) link = &(*link)->next;
    *link = mr->next;
    mr->pd->users--;
    size_t skew = (uintptr_t)mr->bytes % getpagesize();
    if (mr->bytes != verbs->addr) munmap(mr->bytes - skew, verbs->length + skew);
    pinned -= verbs->length;
    free(mr);
    return 0;
}

static Mr *find_region(uint32_t key)
{
    Mr *mr = regions[key % BUCKETS];
    while (mr && mr->verbs.lkey != key) mr = mr->next;
    return mr;
}

char *bytes_at(uint32_t key, uint64_t address)
{
    Mr *mr = find_region(key);
    return mr ? mr->bytes + (address - (uintptr_t)mr->verbs.addr) : NULL;
}

bool permits(Pd *pd, uint32_t key, uint64_t address, uint64_t len, unsigned access)
{
    Mr *mr = find_region(key);
    if (!mr || mr->pd != pd || (mr->access & access) != access) return false;
    uint64_t offset = address - (uintptr_t)mr->verbs.addr;
    return offset <= mr->verbs.length && len <= mr->verbs.length - offset;
}

bool fill_vector(struct mlx5_wqe_av *av, int card, const struct ibv_ah_attr *attr)
{
    if (attr->port_num != 1 || (attr->is_global ? attr->grh.sgid_index : card == ROCE)) return false;
    /* On RoCE, the LID's place holds a UDP source port. */
    *av = (struct mlx5_wqe_av){.stat_rate_sl = attr->sl, .rlid = htobe16(card == ROCE ? 0xc000 : attr->dlid)};
    if (attr->is_global) {
        av->hop_limit = attr->grh.hop_limit;
        av->grh_gid_fl = htobe32((card == INFINIBAND) << 30);
        memcpy(av->rgid, attr->grh.dgid.raw, sizeof av->rgid);
    }
    return true;
}

/* Host 0 is nowhere. */
Place place_of(const struct mlx5_wqe_av *av, int card)
{
    if (card == INFINIBAND) return (Place){be16toh(av->rlid), card};
    Place place = {av->rgid[14] << 8 | av->rgid[15], card};
    return memcmp(gid_of(place).raw, av->rgid, sizeof av->rgid) ? (Place){0, card} : place;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    Ah made = {.verbs = {pd->context, pd, 0}};
    if (!fill_vector(&made.av, card_of(pd->context), attr)) return refuse(EINVAL);
    return memcpy(malloc(sizeof made), &made, sizeof made);
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    explicit_bzero(ah, sizeof(Ah));
    free(ah);
    return 0;
}
