/* A hash table whose values never move. */
#include "recorder.h"

#include <stdlib.h>

struct node {
    struct node *next;
    word key;
    max_align_t value[];
};

static struct node **link_to(struct table *table, word key) {
    struct node **link = &table->chains[(key * 0x9E3779B97F4A7C15u >> 32) & (table->capacity - 1)];
    while (*link && (*link)->key != key) link = &(*link)->next;
    return link;
}

static void grow(struct table *table) {
    size_t before = table->capacity, after = before ? 2 * before : 64;
    struct node **old = table->chains, **chains = calloc(after, sizeof *chains);
    if (!chains) return;
    table->chains = chains, table->capacity = after;
    for (size_t i = 0; i < before; i++)
        for (struct node *node = old[i], *next; node; node = next) {
            next = node->next, node->next = NULL;
            *link_to(table, node->key) = node;
        }
    free(old);
}

void *table_find(struct table *table, word key) {
    struct node *node = table->capacity ? *link_to(table, key) : NULL;
    return node ? node->value : NULL;
}

/* Returns the key's value, for the caller to fill, or NULL if there is no memory. */
void *table_add(struct table *table, word key) {
    if (table->used >= table->capacity) grow(table);
    if (!table->capacity) return NULL;
    struct node **link = link_to(table, key);
    if (!*link && (*link = malloc(sizeof **link + table->value_size))) {
        (*link)->next = NULL, (*link)->key = key;
        table->used++;
    }
    return *link ? (*link)->value : NULL;
}

void table_remove(struct table *table, word key) {
    struct node **link = table->capacity ? link_to(table, key) : NULL;
    if (!link || !*link) return;
    struct node *node = *link;
    *link = node->next;
    table->used--;
    free(node);
}
