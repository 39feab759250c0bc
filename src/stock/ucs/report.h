/* The messages of libucs itself. */
#ifndef STOCK_UCS_REPORT_H_
#define STOCK_UCS_REPORT_H_

#include <stock/core/services.h>

void stock_report(ucs_log_level_t level, const char *file, int line, const char *format, ...)
    UCS_PRINTF(4, 5);

#define stock_error(...) stock_report(UCS_LOG_LEVEL_ERROR, __FILE__, __LINE__, __VA_ARGS__)
#define stock_warn(...)  stock_report(UCS_LOG_LEVEL_WARN, __FILE__, __LINE__, __VA_ARGS__)

#endif
