// What a kernel knows of the thread that runs it. `threads.cpp` runs them.

struct Index { unsigned x, y; };

struct Place {
    Index thread, block, block_size, grid_size;
    long long* shared_words;
    double* shuffled;  // a number for each thread of the block
};

extern "C" {
extern __thread Place* own_place __attribute__((tls_model("initial-exec")));
void wait_for_block();
void wait_for_warp();
void let_other_blocks_run();
}
