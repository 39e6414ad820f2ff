/* Describes a collective by the arguments on which MPI requires all ranks to agree. The words and
 * the digests are those of ddp_recorders/mpi/arguments.py. */
#include "recorder.h"

#include <stdio.h>
#include <string.h>

#define TYPES_UNKNOWN (1L << 62)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define REMEMBERED 32

/* What may differ between two calls of one function. */
struct key {
    const struct function *function;
    const char *kind, *operation; /* such as "float" and "sum" */
    int64_t bytes, item_bytes, root;
};

/* Spelling a call out takes longer than recording it, and programs repeat themselves. */
static __thread struct spelled {
    struct key key;
    int64_t digest;
    char text[sizeof((struct entry *)0)->arguments];
} remembered[REMEMBERED];

/* NULL for a type that is not a plain number. */
static const char *kind_of(MPI_Datatype type) {
    static const struct { MPI_Datatype type; const char *kind; } kinds[] = {
        {MPI_DOUBLE, "float"}, {MPI_FLOAT, "float"}, {MPI_INT, "int"}, {MPI_BYTE, "uint"},
        {MPI_LONG, "int"}, {MPI_LONG_LONG, "int"}, {MPI_SHORT, "int"}, {MPI_CHAR, "int"},
        {MPI_UNSIGNED, "uint"}, {MPI_UNSIGNED_LONG, "uint"}, {MPI_UNSIGNED_LONG_LONG, "uint"},
        {MPI_UNSIGNED_SHORT, "uint"}, {MPI_INT16_T, "int"}, {MPI_INT32_T, "int"},
        {MPI_INT64_T, "int"}, {MPI_UINT16_T, "uint"}, {MPI_UINT32_T, "uint"},
        {MPI_UINT64_T, "uint"}, {MPI_AINT, "int"}, {MPI_OFFSET, "int"}, {MPI_COUNT, "int"},
        {MPI_LONG_DOUBLE, "float"}, {MPI_C_FLOAT_COMPLEX, "complex"},
        {MPI_C_DOUBLE_COMPLEX, "complex"}, {MPI_C_LONG_DOUBLE_COMPLEX, "complex"},
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (kinds[i].type == type) return kinds[i].kind;
    return NULL;
}

static const char *name_of(MPI_Op op) {
    static const struct { MPI_Op op; const char *name; } names[] = {
        {MPI_SUM, "sum"}, {MPI_MAX, "max"}, {MPI_MIN, "min"}, {MPI_PROD, "prod"},
        {MPI_LAND, "land"}, {MPI_LOR, "lor"}, {MPI_LXOR, "lxor"}, {MPI_BAND, "band"},
        {MPI_BOR, "bor"}, {MPI_BXOR, "bxor"}, {MPI_MAXLOC, "maxloc"}, {MPI_MINLOC, "minloc"},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (names[i].op == op) return names[i].name;
    return "own op";
}

/* Whether the operator gives the same result whatever the type is taken to be, or we cannot say. */
static bool takes_raw_bytes(const char *operation) {
    return !operation || strchr("bo", *operation) || strstr(operation, "loc");
}

static int64_t count_at(const struct call *call, const struct function *function, int place) {
    word count = call->arguments[place - 1];
    return function->wide ? (int64_t)count : (int)count;
}

/* False if the arguments cannot be compared. Whatever is wrong with them is for MPI to say. */
static bool measure(struct key *key, const struct call *call, const struct function *function,
                    int ranks) {
    bool in_place = function->buffer && ARGUMENT(void *, buffer) == MPI_IN_PLACE;
    MPI_Datatype type = in_place ? ARGUMENT(MPI_Datatype, other_type) : ARGUMENT(MPI_Datatype, type);
    int64_t count = 0;
    if (function->counts) {
        const void *counts = ARGUMENT(void *, counts);
        for (int i = 0; counts && i < ranks; i++)
            count += function->wide ? ((const MPI_Count *)counts)[i] : ((const int *)counts)[i];
    } else {
        count = count_at(call, function, in_place ? function->other_count : function->count);
    }
    MPI_Count item_bytes;
    if (!type || type == MPI_DATATYPE_NULL || count < 0 || PMPI_Type_size_x(type, &item_bytes))
        return false;
    key->bytes = count * item_bytes;
    bool named = function->typed && item_bytes > 1 && (key->bytes || key->operation);
    if (named && (key->kind = kind_of(type))) key->item_bytes = item_bytes;
    return !named || key->kind || takes_raw_bytes(key->operation);
}

static const char *with_commas(char text[static 32], int64_t number) {
    char *at = text + 31;
    *at = '\0';
    for (int digits = 0; number || !digits; number /= 10) {
        if (digits && digits % 3 == 0) *--at = ',';
        *--at = '0' + number % 10, digits++;
    }
    return at;
}

static void spell_out(struct spelled *spelled, struct key key) {
    char op[32], type[32] = "bytes", number[32], text[160] = "";
    const char *operation = key.operation ? key.operation : "";
    int length = 0;
    if (key.kind) snprintf(type, sizeof type, "%s%ld", key.kind, 8 * key.item_bytes);
    if (key.operation) length += sprintf(text, "%s of ", operation);
    if (key.bytes != NONE)
        length += sprintf(text + length, "%s %s ", with_commas(number, key.bytes / key.item_bytes),
                          type);
    if (key.root != NONE) length += sprintf(text + length, "root %ld ", key.root);
    text[length ? length - 1 : 0] = '\0';
    spelled->key = key;
    strncpy(spelled->text, text, sizeof spelled->text);

    /* Working programs mix a collective file call with its form that takes an offset. */
    char *offset = strstr(strcpy(op, key.function->op), "_at_all");
    if (offset) memmove(offset, offset + 3, strlen(offset + 3) + 1);
    snprintf(text, sizeof text, "%s %s %ld %ld", op, operation, key.bytes, key.root);
    spelled->digest = (digest(type) & 0x3FFFFFFF) << 32 | (digest(text) & 0xFFFFFFFF) | 1;
    if (key.function->typed && key.bytes != NONE && !key.kind && takes_raw_bytes(key.operation))
        spelled->digest |= TYPES_UNKNOWN;
}

/* Returns the call's digest, which is 0 if its arguments are unknown. */
int64_t describe_collective(struct entry *entry, const struct call *call,
                            const struct function *function, const struct group *group) {
    struct key key = {function, NULL, NULL, NONE, 1, NONE};
    if (!group->between_groups) { /* whose two sides give different roots and counts */
        if (function->operation) key.operation = name_of(ARGUMENT(MPI_Op, operation));
        if (function->root) key.root = ARGUMENT(int, root);
        if (function->type && !measure(&key, call, function, group->size)) {
            strcpy(entry->arguments, "?");
            return 0;
        }
    }
    uint64_t hash = (word)function + (word)key.kind + (word)key.operation + key.bytes + key.root;
    struct spelled *spelled = &remembered[(hash * 0x9E3779B97F4A7C15u >> 32) % REMEMBERED];
    if (memcmp(&spelled->key, &key, sizeof key)) spell_out(spelled, key);
    memcpy(entry->arguments, spelled->text, sizeof entry->arguments);
    entry->bytes = key.bytes == NONE ? 0 : key.bytes;
    return spelled->digest;
}

int64_t extend_history(int64_t history, int64_t call_digest) {
    if (!history || !call_digest) return 0;
    uint64_t mixed = (uint64_t)history * 1000003 + call_digest;
    return (mixed & (TYPES_UNKNOWN - 1)) | ((history | call_digest) & TYPES_UNKNOWN);
}
