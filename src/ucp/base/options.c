#include "options.h"

UCS_OPTIONS_DEFINE(ucp_core, UCP_OPTIONS);
