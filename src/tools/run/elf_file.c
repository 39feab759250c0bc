#include "elf_file.h"

#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    const char *bytes;
    size_t size;
} span_t;

/* Empty unless all of it is inside. */
static span_t part_of(span_t whole, uint64_t offset, uint64_t size)
{
    return offset <= whole.size && size <= whole.size - offset
               ? (span_t){whole.bytes + offset, size}
               : (span_t){whole.bytes, 0};
}

static bool read_entry(span_t table, size_t index, void *entry, size_t size)
{
    span_t part = part_of(table, index * size, size);

    memcpy(entry, part.bytes, part.size);
    return part.size == size;
}

static const char *string_at(span_t strings, uint64_t offset)
{
    return offset < strings.size && memchr(strings.bytes + offset, 0, strings.size - offset) != NULL
               ? strings.bytes + offset
               : "";
}

static void visit_section(uint32_t type, span_t table, span_t strings, elf_visitor_t *visit,
                          void *arg)
{
    Elf64_Dyn entry;
    Elf64_Sym symbol;

    for (size_t i = 0; type == SHT_DYNAMIC && read_entry(table, i, &entry, sizeof(entry)); i++) {
        if (entry.d_tag == DT_NEEDED) {
            visit(ELF_NEEDED, string_at(strings, entry.d_un.d_val), arg);
        }
    }
    for (size_t i = 1; type == SHT_DYNSYM && read_entry(table, i, &symbol, sizeof(symbol)); i++) {
        if (symbol.st_shndx != SHN_UNDEF) {
            visit(ELF_EXPORT, string_at(strings, symbol.st_name), arg);
        } else if (ELF64_ST_BIND(symbol.st_info) != STB_WEAK) {
            visit(ELF_IMPORT, string_at(strings, symbol.st_name), arg);
        }
    }
}

static bool visit_file(span_t file, elf_visitor_t *visit, void *arg)
{
    Elf64_Ehdr header;
    Elf64_Shdr section, names;
    bool is_dynamic = false;

    if (!read_entry(file, 0, &header, sizeof(header)) ||
        memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64) {
        return false;
    }
    span_t sections = part_of(file, header.e_shoff, header.e_shnum * sizeof(section));
    for (size_t i = 0; read_entry(sections, i, &section, sizeof(section)); i++) {
        if (read_entry(sections, section.sh_link, &names, sizeof(names))) {
            visit_section(section.sh_type, part_of(file, section.sh_offset, section.sh_size),
                          part_of(file, names.sh_offset, names.sh_size), visit, arg);
            is_dynamic |= section.sh_type == SHT_DYNSYM;
        }
    }
    return is_dynamic;
}

bool elf_visit_names(const char *path, elf_visitor_t *visit, void *arg)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status;

    if (fd < 0) {
        return false;
    }
    size_t size = fstat(fd, &status) == 0 && S_ISREG(status.st_mode) ? (size_t)status.st_size : 0;
    void *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    close(fd);
    if (bytes == MAP_FAILED) {
        return false;
    }
    bool is_dynamic = visit_file((span_t){bytes, size}, visit, arg);
    munmap(bytes, size);
    return is_dynamic;
}
