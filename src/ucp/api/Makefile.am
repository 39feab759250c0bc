## The installed headers. Every other header in the tree is private.

public_headers += \
    src/ucm/api/ucm.h \
    src/ucp/api/device/ucp_host.h \
    src/ucp/api/ucp.h \
    src/ucp/api/ucp_am.h \
    src/ucp/api/ucp_compat.h \
    src/ucp/api/ucp_context.h \
    src/ucp/api/ucp_datatype.h \
    src/ucp/api/ucp_def.h \
    src/ucp/api/ucp_endpoint.h \
    src/ucp/api/ucp_listener.h \
    src/ucp/api/ucp_memory.h \
    src/ucp/api/ucp_request.h \
    src/ucp/api/ucp_rma.h \
    src/ucp/api/ucp_stream.h \
    src/ucp/api/ucp_tag.h \
    src/ucp/api/ucp_version.h \
    src/ucp/api/ucp_worker.h \
    src/ucs/config/types.h \
    src/ucs/memory/memory_type.h \
    src/ucs/sys/compiler_def.h \
    src/ucs/type/cpu_set.h \
    src/ucs/type/status.h \
    src/ucs/type/thread_mode.h \
    src/uct/api/version.h
