/* What the C tests share. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: it is not true that %s\n", __FILE__, __LINE__, #condition); \
            exit(1); \
        } \
    } while (0)

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline unsigned char pattern_at(int seed, size_t index) { return (unsigned char)(seed * 31 + index + index / 251); }

/* Bytes that differ with the seed and with their position. */
static inline unsigned char *pattern(int seed, size_t length)
{
    unsigned char *bytes = malloc(length + 1);
    for (size_t index = 0; index < length; index++)
        bytes[index] = pattern_at(seed, index);
    return bytes;
}

static inline int has_pattern(const void *bytes, int seed, size_t length)
{
    for (size_t index = 0; index < length; index++)
        if (((const unsigned char *)bytes)[index] != pattern_at(seed, index))
            return 0;
    return 1;
}
