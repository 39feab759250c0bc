/* The dynamic names of a program or library, read without loading it. */
#ifndef TOOLS_RUN_ELF_FILE_H_
#define TOOLS_RUN_ELF_FILE_H_

#include <stdbool.h>

typedef enum {
    ELF_NEEDED, /* a library's name */
    ELF_IMPORT, /* a symbol that it cannot do without */
    ELF_EXPORT
} elf_name_kind_t;

typedef void elf_visitor_t(elf_name_kind_t kind, const char *name, void *arg);

/* False if this is not a dynamic object of this machine's class. */
bool elf_visit_names(const char *path, elf_visitor_t *visit, void *arg);

#endif
