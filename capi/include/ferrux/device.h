/*
 * The host side of operations that GPU kernels start. Part of <ucp/api/ucp.h>.
 * Ferrux has no such operations: making a memory list gives UCS_ERR_UNSUPPORTED.
 */

typedef struct ucp_device_local_mem_list  *ucp_device_local_mem_list_h;
typedef struct ucp_device_remote_mem_list *ucp_device_remote_mem_list_h;

enum ucp_device_mem_list_elem_field {
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_MEMH        = UCS_BIT(0),
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_RKEY        = UCS_BIT(1),
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_LOCAL_ADDR  = UCS_BIT(2),
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_REMOTE_ADDR = UCS_BIT(3),
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_LENGTH      = UCS_BIT(4),
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_EP          = UCS_BIT(5)
};

typedef struct ucp_device_mem_list_elem {
    uint64_t   field_mask;
    ucp_mem_h  memh;
    void       *local_addr;
    size_t     length;
    uint64_t   remote_addr;
    ucp_rkey_h rkey;
    ucp_ep_h   ep;
} ucp_device_mem_list_elem_t;

enum ucp_device_mem_list_params_field {
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENTS     = UCS_BIT(0),
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENT_SIZE = UCS_BIT(1),
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_NUM_ELEMENTS = UCS_BIT(2),
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_WORKER       = UCS_BIT(3)
};

typedef struct ucp_device_mem_list_params {
    uint64_t                         field_mask;
    size_t                           element_size;
    size_t                           num_elements;
    ucp_worker_h                     worker;
    const ucp_device_mem_list_elem_t *elements;
} ucp_device_mem_list_params_t;

ucs_status_t ucp_device_local_mem_list_create(const ucp_device_mem_list_params_t *params,
                                              ucp_device_local_mem_list_h *list);
ucs_status_t ucp_device_remote_mem_list_create(const ucp_device_mem_list_params_t *params,
                                               ucp_device_remote_mem_list_h *list);
uint32_t ucp_device_get_mem_list_length(const void *list);
void ucp_device_mem_list_release(void *list);

enum ucp_device_counter_params_field {
    UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE = UCS_BIT(0),
    UCP_DEVICE_COUNTER_PARAMS_FIELD_MEMH     = UCS_BIT(1)
};

/* Hints, not needed. */
typedef struct ucp_device_counter_params {
    uint64_t          field_mask;
    ucs_memory_type_t mem_type;
    ucp_mem_h         memh;
} ucp_device_counter_params_t;

/* Clear and read a 64-bit counter in host or GPU memory. */
ucs_status_t ucp_device_counter_init(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                     void *counter);
uint64_t ucp_device_counter_read(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                 void *counter);
