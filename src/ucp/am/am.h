/* Active messages. On the wire the user's header follows the data, so that the data starts where a
 * descriptor's does, aligned. */
#ifndef UCP_AM_AM_H_
#define UCP_AM_AM_H_

#include <ucp/conn/conn.h>

#define UCP_AM_MAX_HEADER (8 * UCS_KIB)
#define UCP_AM_MAX_ID     UINT16_MAX

extern const ucp_feature_t ucp_am_feature;

#endif
