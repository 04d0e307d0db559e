/* Settings, and the context that opens the transports. Part of <ucp/api/ucp.h>. */

enum ucp_lib_attr_field { UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = UCS_BIT(0) };

typedef struct ucp_lib_attr {
    uint64_t          field_mask;
    ucs_thread_mode_t max_thread_level; /* always UCS_THREAD_MODE_MULTI */
} ucp_lib_attr_t;

ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

/*
 * Gathers settings from ucx.conf, a file, UCX_* variables and <prefix>_UCX_* variables; later ones
 * win. prefix and file may be NULL, and a file that does not exist is skipped.
 */
ucs_status_t ucp_config_read(const char *prefix, const char *file, ucp_config_t **config);

/* Sets a key, given without UCX_. UCX's keys that mean nothing to Ferrux are accepted. */
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *key, const char *value);

void ucp_config_release(ucp_config_t *config);

typedef enum {
    UCS_CONFIG_PRINT_CONFIG          = UCS_BIT(0), /* a UCX_KEY=value line for each key */
    UCS_CONFIG_PRINT_HEADER          = UCS_BIT(1), /* the title */
    UCS_CONFIG_PRINT_DOC             = UCS_BIT(2), /* help, as comments */
    UCS_CONFIG_PRINT_HIDDEN          = UCS_BIT(3), /* no effect: no key is hidden */
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = UCS_BIT(4)  /* comment out keys that nothing sets */
} ucs_config_print_flags_t;

void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t flags);

/* What a program means to use. Ferrux has its features on whether they are asked for or not. */
enum ucp_feature {
    UCP_FEATURE_TAG           = UCS_BIT(0),
    UCP_FEATURE_RMA           = UCS_BIT(1),
    UCP_FEATURE_AMO32         = UCS_BIT(2),
    UCP_FEATURE_AMO64         = UCS_BIT(3),
    UCP_FEATURE_WAKEUP        = UCS_BIT(4),
    UCP_FEATURE_STREAM        = UCS_BIT(5),
    UCP_FEATURE_AM            = UCS_BIT(6),
    UCP_FEATURE_EXPORTED_MEMH = UCS_BIT(7), /* accepted, but not offered */
    UCP_FEATURE_DEVICE        = UCS_BIT(8)  /* accepted, but not offered */
};

/* Each runs once for a request's storage, however many operations reuse it. */
typedef void (*ucp_request_init_callback_t)(void *request);
typedef void (*ucp_request_cleanup_callback_t)(void *request);

enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES          = UCS_BIT(0),
    UCP_PARAM_FIELD_REQUEST_SIZE      = UCS_BIT(1),
    UCP_PARAM_FIELD_REQUEST_INIT      = UCS_BIT(2),
    UCP_PARAM_FIELD_REQUEST_CLEANUP   = UCS_BIT(3),
    UCP_PARAM_FIELD_TAG_SENDER_MASK   = UCS_BIT(4),
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = UCS_BIT(5),
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = UCS_BIT(6),
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = UCS_BIT(7),
    UCP_PARAM_FIELD_NAME              = UCS_BIT(8),
    UCP_PARAM_FIELD_NODE_LOCAL_ID     = UCS_BIT(9)
};

typedef struct ucp_params {
    uint64_t                       field_mask;
    uint64_t                       features;     /* required */
    size_t                         request_size; /* your bytes, at each request's address */
    ucp_request_init_callback_t    request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    uint64_t                       tag_sender_mask;   /* a hint, not needed */
    int                            mt_workers_shared; /* a hint, not needed */
    size_t                         estimated_num_eps; /* a hint, not needed */
    size_t                         estimated_num_ppn; /* a hint, not needed */
    const char                     *name;
    size_t                         node_local_id; /* a hint, not needed */
} ucp_params_t;

/* With a NULL config, the settings are those of ucp_config_read(NULL, NULL, ...). */
ucs_status_t ucp_init_version(unsigned major, unsigned minor, const ucp_params_t *params,
                              const ucp_config_t *config, ucp_context_h *context);

static __inline__ ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config,
                                        ucp_context_h *context)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context);
}

void ucp_cleanup(ucp_context_h context);

enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE        = UCS_BIT(0),
    UCP_ATTR_FIELD_THREAD_MODE         = UCS_BIT(1),
    UCP_ATTR_FIELD_MEMORY_TYPES        = UCS_BIT(2),
    UCP_ATTR_FIELD_NAME                = UCS_BIT(3),
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = UCS_BIT(4)
};

typedef struct ucp_context_attr {
    uint64_t          field_mask;
    size_t            request_size; /* the library's bytes, below an external request */
    ucs_thread_mode_t thread_mode;
    uint64_t          memory_types; /* UCS_BIT(type) for each usable type */
    char              name[UCP_ENTITY_NAME_MAX];
    size_t            device_counter_size;
} ucp_context_attr_t;

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);

/* Lists the transports in use, and why each other one is not. */
void ucp_context_print_info(ucp_context_h context, FILE *stream);
