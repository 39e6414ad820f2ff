/* Describes a collective by the arguments on which MPI requires all ranks to agree. The words and
 * the digests are those of ddp_watchdog/recorders/mpi/arguments.py. */
#include "recorder.h"

#include <string.h>

#define TYPES_UNKNOWN (1L << 62)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* What may differ between two calls of one function. */
struct key {
    const char *kind, *operation; /* such as "float" and "sum" */
    int64_t bytes, item_bytes, root;
};

/* Returns "int", "float" and so on, or NULL for a type that is not a plain number. */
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
        {MPI_INTEGER, "int"}, {MPI_REAL, "float"}, {MPI_DOUBLE_PRECISION, "float"},
        {MPI_COMPLEX, "complex"}, {MPI_DOUBLE_COMPLEX, "complex"},
#if defined(MPI_INTEGER4) && defined(MPI_INTEGER8) /* an MPI need not have the sized ones */
        {MPI_INTEGER4, "int"}, {MPI_INTEGER8, "int"},
#endif
#if defined(MPI_REAL4) && defined(MPI_REAL8) && defined(MPI_COMPLEX8) && defined(MPI_COMPLEX16)
        {MPI_REAL4, "float"}, {MPI_REAL8, "float"}, {MPI_COMPLEX8, "complex"},
        {MPI_COMPLEX16, "complex"},
#endif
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

/* Whether raw bytes may stand for any type: with no operator, a bitwise one, the program's own,
 * MINLOC or MAXLOC. The same rule is in model/evidence.py. */
static bool takes_raw_bytes(const char *operation) {
    return !operation || strchr("bo", *operation) || strstr(operation, "loc");
}

static int64_t count_at(const struct call *call, const struct function *function, int place) {
    word count = call->arguments[place - 1];
    return function->wide ? (int64_t)count : (int)count;
}

/* Fills in the key's size and type. Returns false if the arguments cannot be compared, and leaves
 * it to MPI to report bad ones. */
static bool measure(struct key *key, const struct call *call, const struct function *function,
                    int ranks) {
    bool in_place = function->buffer && ARGUMENT(void *, buffer) == MPI_IN_PLACE;
    MPI_Datatype type =
        in_place ? ARGUMENT(MPI_Datatype, other_type) : ARGUMENT(MPI_Datatype, type);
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

/* Appends a number and returns the new end, as stpcpy does. sprintf would take longer than the rest
 * of the record. */
static char *add_number(char *at, int64_t number, bool with_commas) {
    char text[32], *first = text + sizeof text - 1;
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    *first = '\0';
    for (int digits = 0; rest || !digits; rest /= 10) {
        if (with_commas && digits && digits % 3 == 0) *--first = ',';
        *--first = '0' + rest % 10, digits++;
    }
    if (number < 0) *--first = '-';
    return stpcpy(at, first);
}

static void spell_out(struct entry *entry, const struct key *key, const char *type) {
    char text[128] = "", *at = text;
    if (key->operation) at = stpcpy(stpcpy(at, key->operation), " of ");
    if (key->bytes != NONE) {
        at = add_number(at, key->bytes / key->item_bytes, true);
        at = stpcpy(stpcpy(stpcpy(at, " "), type), " ");
    }
    if (key->root != NONE) at = stpcpy(add_number(stpcpy(at, "root "), key->root, false), " ");
    if (at > text) at[-1] = '\0';
    memcpy(entry->arguments, text, sizeof entry->arguments);
    entry->bytes = key->bytes == NONE ? 0 : key->bytes;
}

static int64_t digest_of(const struct function *function, const struct key *key, const char *type) {
    char text[128];
    /* Working programs mix a collective file call with its form that takes an offset. */
    char *at = stpcpy(text, function->op);
    char *offset = function->file ? strstr(text, "_at_all") : NULL;
    if (offset) at = stpcpy(offset, function->op + (offset - text) + strlen("_at"));
    at = stpcpy(stpcpy(stpcpy(at, " "), key->operation ? key->operation : ""), " ");
    add_number(stpcpy(add_number(at, key->bytes, false), " "), key->root, false);
    bool untyped = function->typed && key->bytes != NONE && !key->kind;
    int64_t flag = untyped && takes_raw_bytes(key->operation) ? TYPES_UNKNOWN : 0;
    return flag | (digest(type) & 0x3FFFFFFF) << 32 | (digest(text) & 0xFFFFFFFF) | 1;
}

/* Writes the arguments into the entry. Returns the call's digest, or 0 if they are unknown. */
int64_t describe_collective(struct entry *entry, const struct call *call,
                            const struct function *function, const struct group *group) {
    struct key key = {NULL, NULL, NONE, 1, NONE};
    if (!group->between_groups) { /* an intercommunicator's sides differ in roots and counts */
        if (function->operation) key.operation = name_of(ARGUMENT(MPI_Op, operation));
        if (function->root) key.root = ARGUMENT(int, root);
        if (function->type && !measure(&key, call, function, group->size)) {
            strcpy(entry->arguments, "?");
            return 0;
        }
    }
    char type[32] = "bytes";
    if (key.kind) add_number(stpcpy(type, key.kind), 8 * key.item_bytes, false);
    spell_out(entry, &key, type);
    return digest_of(function, &key, type);
}

int64_t extend_history(int64_t history, int64_t call_digest) {
    if (!history || !call_digest) return 0;
    uint64_t mixed = (uint64_t)history * 1000003 + call_digest;
    return (mixed & (TYPES_UNKNOWN - 1)) | ((history | call_digest) & TYPES_UNKNOWN);
}
