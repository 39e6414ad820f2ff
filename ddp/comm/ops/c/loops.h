/* What the compiled loops share. */
#define EXPORTED __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Chosen as the library loads, since unlike hosts may share the folder that it is kept in. */
#if defined(__x86_64__) && __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
