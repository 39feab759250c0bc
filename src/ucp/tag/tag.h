/* Tagged messages. */
#ifndef UCP_TAG_TAG_H_
#define UCP_TAG_TAG_H_

#include "match.h"

extern const ucp_feature_t ucp_tag_feature;

#endif
