/* Writes JSON to stdout, one document a line. `key` is NULL at the top and inside an array. */
#ifndef TOOLS_COMMON_JSON_H_
#define TOOLS_COMMON_JSON_H_

/* The bracket makes it an object or an array. */
void json_open(const char *key, char bracket);
void json_close(char bracket);

/* A byte that is not UTF-8 becomes U+FFFD. */
void json_text(const char *key, const char *text);
void json_number(const char *key, double value);

#endif
