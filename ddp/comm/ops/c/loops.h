/* What the compiled loops share. */
#define EXPORTED __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Compiles a function for several instruction sets, of which the loader picks the best.
 * -march=native would not do, since hosts with different processors may share the library. */
#if defined(__x86_64__) && __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
