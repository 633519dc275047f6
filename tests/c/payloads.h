/* Payloads in which no two words are alike, made a word at a time since they run to gigabytes. */

#include <stdint.h>
#include <string.h>

/* An odd factor keeps different inputs different. A payload has fewer than 2^24 words. */
static inline uint64_t word_at(uint64_t serial, size_t index) { return ((serial + 1) << 24 | index) * 0x9e3779b97f4a7c15; }

static inline void write_payload(void *words, uint64_t serial, size_t length)
{
    for (size_t index = 0; index < length / 8; index++)
        ((uint64_t *)words)[index] = word_at(serial, index);
}

static inline int is_byte(char byte, uint64_t serial, size_t offset)
{
    uint64_t word = word_at(serial, offset / 8);
    return byte == ((char *)&word)[offset % 8];
}

/* Whether these are the bytes of payload `serial` from `offset` on. */
static inline int is_payload(const char *bytes, uint64_t serial, size_t offset, size_t length)
{
    size_t end = offset + length;
    uint64_t differences = 0, word;
    for (; offset < end && offset % 8 != 0; offset++, bytes++)
        differences |= !is_byte(*bytes, serial, offset);
    for (size_t index = offset / 8; end - offset >= 8; index++, offset += 8, bytes += 8) {
        memcpy(&word, bytes, 8);
        differences |= word ^ word_at(serial, index);
    }
    for (; offset < end; offset++, bytes++)
        differences |= !is_byte(*bytes, serial, offset);
    return differences == 0;
}
