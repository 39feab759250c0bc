/* These programs use the installed headers alone, so that each can be linked with stock UCX too.
 * What passes on both has stock's layout and behaviour. OURS guards what we promise beyond it. */
#ifndef TEST_STOCK_CHECK_H_
#define TEST_STOCK_CHECK_H_

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 \
                 : (printf("%s:%d: not so: %s\n", __FILE__, __LINE__, #condition), exit(1)))

#define CHECK_TEXT(expected, actual) CHECK(strcmp(expected, actual) == 0)

#endif
