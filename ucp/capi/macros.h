/* What the interface has besides functions, types and constants. */

#define UCS_BIT(bit) (1ul << (bit))
#define UCS_MASK(bits) ((bits) < 64 ? UCS_BIT(bits) - 1 : ~0ul)
#define UCS_PTR_BYTE_OFFSET(pointer, bytes) ((void *)((uintptr_t)(pointer) + (uintptr_t)(bytes)))
#define UCS_PTR_BYTE_DIFF(from, to) ((ptrdiff_t)((intptr_t)(to) - (intptr_t)(from)))

#define UCP_VERSION_MAJOR_SHIFT 24
#define UCP_VERSION_MINOR_SHIFT 16
#define UCP_VERSION(major, minor) ((major) << UCP_VERSION_MAJOR_SHIFT | (minor) << UCP_VERSION_MINOR_SHIFT)
#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)

#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID NULL

/* A ucs_status_ptr_t holds an error as a small negative number. */
#define UCS_STATUS_IS_ERR(status) ((status) < UCS_OK)
#define UCS_STATUS_PTR(status) ((ucs_status_ptr_t)(intptr_t)(status))
#define UCS_PTR_RAW_STATUS(pointer) ((ucs_status_t)(intptr_t)(pointer))
#define UCS_PTR_IS_ERR(pointer) ((uintptr_t)(pointer) - (uintptr_t)UCS_ERR_LAST < (uintptr_t)-UCS_ERR_LAST)
#define UCS_PTR_IS_PTR(pointer) ((uintptr_t)(pointer) - (uintptr_t)UCS_ERR_LAST > (uintptr_t)-UCS_ERR_LAST)
#define UCS_PTR_STATUS(pointer) \
    ((ucs_status_t)(UCS_PTR_IS_PTR(pointer) ? UCS_INPROGRESS : UCS_PTR_RAW_STATUS(pointer)))

static inline int ucs_status_is_within(int status, int first, int last) { return last <= status && status <= first; }
#define UCS_IS_LINK_ERROR(status) ucs_status_is_within(status, UCS_ERR_FIRST_LINK_FAILURE, UCS_ERR_LAST_LINK_FAILURE)
#define UCS_IS_ENDPOINT_ERROR(status) \
    ucs_status_is_within(status, UCS_ERR_FIRST_ENDPOINT_FAILURE, UCS_ERR_LAST_ENDPOINT_FAILURE)

#define ucp_dt_make_contig(size) (UCP_DATATYPE_CONTIG | (ucp_datatype_t)(size) << UCP_DATATYPE_SHIFT)
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

/* Sets of processors. One beyond the set is never in it. */
#define UCS_CPU_SETSIZE 1024
#define UCS_NCPUBITS (8 * sizeof(unsigned long))

static inline int ucs_cpu_is_set(int cpu, const ucs_cpu_set_t *set)
{
    size_t index = (size_t)cpu;
    return index < UCS_CPU_SETSIZE && (set->ucs_bits[index / UCS_NCPUBITS] >> index % UCS_NCPUBITS & 1);
}

static inline void ucs_cpu_assign(int cpu, ucs_cpu_set_t *set, int value)
{
    size_t index = (size_t)cpu;
    if (index < UCS_CPU_SETSIZE && ucs_cpu_is_set(cpu, set) != value)
        set->ucs_bits[index / UCS_NCPUBITS] ^= UCS_BIT(index % UCS_NCPUBITS);
}

#define UCS_CPU_SET(cpu, set) ucs_cpu_assign(cpu, set, 1)
#define UCS_CPU_CLR(cpu, set) ucs_cpu_assign(cpu, set, 0)
#define UCS_CPU_ZERO(set) ((void)__builtin_memset(set, 0, sizeof(ucs_cpu_set_t)))

/** Makes a context, for the version of the interface that the program was built with. */
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config, ucp_context_h *context_p)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p);
}
