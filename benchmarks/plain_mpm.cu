// The material point method as one writes it by hand: a dense 2-D grid, a thread for each particle, atomic sums.
// The material is corotated, with both Lame parameters equal. Each kernel is followed by its adjoint.

struct Scene {
    long long count, cells;
    float* states;  // (steps + 1, 12, count): x, v, C and F
    float* nodes;  // (steps, cells * cells, 3): a momentum and then a velocity, and the mass
    float* gradient;  // (12, count), of one state after another
    float* pulled;  // (cells * cells, 3): the gradient of the nodes' velocities
    float* pushed;  // the same of their momenta and masses
};

#define KERNEL(name) extern "C" __global__ void name(const Scene* given, int step, int, int)
#define FOR(i, count) for (int i = 0; i < (count); ++i)
#define FOR_ENTRIES FOR(a, 2) FOR(b, 2)
#define ONE_OF(total) \
    const Scene s = *given; \
    const int own = blockIdx.x * blockDim.x + threadIdx.x; \
    float* const nodes = s.nodes + 3 * step * s.cells * s.cells; \
    if (own >= (total)) return;

struct Particle { float x[2], v[2], C[2][2], F[2][2]; };

static __device__ Particle load(const Scene& s, const float* state, int own) {
    Particle p;
    FOR(k, 12) ((float*)&p)[k] = state[k * s.count + own];
    return p;
}

static __device__ void store(const Scene& s, float* state, int own, const Particle& p, int first, int end) {
    for (int k = first; k < end; ++k) state[k * s.count + own] = ((const float*)&p)[k];
}

static __device__ float* state_at(const Scene& s, int step) { return s.states + 12 * step * s.count; }

// Calls `visit(node, weight, slope of the weight, arm)` for the nine nodes around a place.
template <class Visit> static __device__ void around(const Scene& s, const float* x, Visit visit) {
    int base[2];
    float f[2], w[3][2], dw[3][2];
    FOR(a, 2) {
        base[a] = (int)(x[a] * s.cells - 0.5f), f[a] = x[a] * s.cells - base[a];
        dw[0][a] = f[a] - 1.5f, dw[1][a] = 2 - 2 * f[a], dw[2][a] = f[a] - 0.5f;
        w[0][a] = 0.5f * dw[0][a] * dw[0][a], w[1][a] = 0.75f - (f[a] - 1) * (f[a] - 1), w[2][a] = 0.5f * dw[2][a] * dw[2][a];
    }
#pragma unroll
    FOR(k, 9) {
        const int i = k / 3, j = k % 3;
        const float slope[2] = {dw[i][0] * w[j][1], w[i][0] * dw[j][1]}, arm[2] = {i - f[0], j - f[1]};
        visit(3 * ((base[0] + i) * (int)s.cells + base[1] + j), w[i][0] * w[j][1], slope, arm);
    }
}

struct Strain {
    float F[2][2], R[2][2], affine[2][2], J, inverse_size;

    __device__ Strain(const Scene& s, const Particle& p) {
        FOR_ENTRIES F[a][b] = p.F[a][b] + DT * (p.C[a][0] * p.F[0][b] + p.C[a][1] * p.F[1][b]);
        const float c = F[0][0] + F[1][1], n = F[1][0] - F[0][1];
        J = F[0][0] * F[1][1] - F[0][1] * F[1][0], inverse_size = 1 / sqrt(c * c + n * n);
        R[0][0] = R[1][1] = c * inverse_size, R[1][0] = n * inverse_size, R[0][1] = -R[1][0];
        FOR_ENTRIES {
            const float shear = (F[a][0] - R[a][0]) * F[b][0] + (F[a][1] - R[a][1]) * F[b][1];
            affine[a][b] = p.C[a][b] / s.cells - 4 * DT * s.cells * LAME * (2 * shear + (a == b) * (J - 1) * J);
        }
    }
};

KERNEL(to_grid) {
    ONE_OF(s.count)
    Particle p = load(s, state_at(s, step), own);
    const Strain e(s, p);
    around(s, p.x, [&](int node, float w, const float*, const float* arm) {
        FOR(a, 2) atomicAdd(nodes + node + a, w * (p.v[a] + e.affine[a][0] * arm[0] + e.affine[a][1] * arm[1]));
        atomicAdd(nodes + node + 2, w);
    });
    FOR_ENTRIES p.F[a][b] = e.F[a][b];
    store(s, state_at(s, step + 1), own, p, 8, 12);
}

KERNEL(to_grid_adjoint) {
    ONE_OF(s.count)
    const Particle p = load(s, state_at(s, step), own);
    const Strain e(s, p);
    Particle g = load(s, s.gradient, own);
    float affine[2][2] = {}, F[2][2], turn = 0;
    g.v[0] = g.v[1] = 0;
    around(s, p.x, [&](int node, float w, const float* slope, const float* arm) {
        const float push[2] = {s.pushed[node], s.pushed[node + 1]};
        float weight = s.pushed[node + 2];
        FOR(a, 2) weight += push[a] * (p.v[a] + e.affine[a][0] * arm[0] + e.affine[a][1] * arm[1]), g.v[a] += w * push[a];
        FOR(b, 2) g.x[b] += s.cells * (weight * slope[b] - w * (push[0] * e.affine[0][b] + push[1] * e.affine[1][b]));
        FOR_ENTRIES affine[a][b] += w * push[a] * arm[b];
    });
    const float scale = -4 * DT * s.cells * LAME, turned[2][2] = {{e.R[0][1], -e.R[0][0]}, {e.R[0][0], e.R[0][1]}};
    FOR_ENTRIES {
        const float left = 2 * scale * (affine[a][0] * e.F[0][b] + affine[a][1] * e.F[1][b]);
        const float right = 2 * scale * (affine[0][a] * (e.F[0][b] - e.R[0][b]) + affine[1][a] * (e.F[1][b] - e.R[1][b]));
        const float cofactor = (a == b ? 1 : -1) * e.F[1 - a][1 - b];
        F[a][b] = g.F[a][b] + left + right + scale * (affine[0][0] + affine[1][1]) * (2 * e.J - 1) * cofactor;
        turn -= left * turned[a][b];
    }
    FOR_ENTRIES F[a][b] += turn * e.inverse_size * turned[a][b];
    FOR_ENTRIES {
        g.C[a][b] = affine[a][b] / s.cells + DT * (F[a][0] * p.F[b][0] + F[a][1] * p.F[b][1]);
        g.F[a][b] = F[a][b] + DT * (p.C[0][a] * F[0][b] + p.C[1][a] * F[1][b]);
    }
    store(s, s.gradient, own, g, 0, 12);
}

KERNEL(on_grid) {
    ONE_OF(s.cells * s.cells)
    float* const node = nodes + 3 * own;
    if (node[2] > 0) FOR(a, 2) node[a] = node[a] / (node[2] + 1e-10f) - a * DT * GRAVITY;
}

KERNEL(on_grid_adjoint) {
    ONE_OF(s.cells * s.cells)
    const float* const node = nodes + 3 * own;
    float mass = 0;
    FOR(a, 2) {
        const float push = s.pulled[3 * own + a] / (node[2] + 1e-10f);
        s.pushed[3 * own + a] = push, s.pulled[3 * own + a] = 0;
        mass -= push * (node[a] + a * DT * GRAVITY);
    }
    s.pushed[3 * own + 2] = mass;
}

KERNEL(from_grid) {
    ONE_OF(s.count)
    Particle p = {};
    FOR(a, 2) p.x[a] = state_at(s, step)[a * s.count + own];
    around(s, p.x, [&](int node, float w, const float*, const float* arm) {
        FOR(a, 2) p.v[a] += w * nodes[node + a];
        FOR_ENTRIES p.C[a][b] += 4 * s.cells * w * nodes[node + a] * arm[b];
    });
    FOR(a, 2) p.x[a] += DT * p.v[a];
    store(s, state_at(s, step + 1), own, p, 0, 8);
}

KERNEL(from_grid_adjoint) {
    ONE_OF(s.count)
    const Particle p = load(s, state_at(s, step), own);
    Particle g = load(s, s.gradient, own);
    FOR(a, 2) g.v[a] += DT * g.x[a];
    FOR_ENTRIES g.C[a][b] *= 4 * s.cells;
    around(s, p.x, [&](int node, float w, const float* slope, const float* arm) {
        const float u[2] = {nodes[node], nodes[node + 1]};
        float weight = 0;
        FOR(a, 2) {
            const float pull = g.v[a] + g.C[a][0] * arm[0] + g.C[a][1] * arm[1];
            atomicAdd(s.pulled + node + a, w * pull);
            weight += u[a] * pull;
        }
        FOR(b, 2) g.x[b] += s.cells * (weight * slope[b] - w * (u[0] * g.C[0][b] + u[1] * g.C[1][b]));
    });
    store(s, s.gradient, own, g, 0, 2);
}
