// The simulator: an accelerator's RTL, a host on its AXI4-Lite port, and a memory on its AXI4 port.
//
// The memory answers a burst `latency` cycles after its address, and moves one 64-bit word a cycle each way. It holds
// eight bursts each way. A write takes effect when it is answered. It checks the master against the rules of AXI.
#include <algorithm>
#include <cstdint>
#include <deque>

#include "Vaccelerator.h"
#include "verilated.h"

namespace {

constexpr unsigned kOutstanding = 8, kLongestBurst = 16, kDecodeError = 3, kRegisterCycles = 100;

struct Burst {
    uint32_t address;
    unsigned words;
    uint64_t due;
    unsigned done = 0;
    uint64_t data[kLongestBurst];
};

// What a master offered and the slave did not take must be offered again.
struct Offer {
    bool waits = false;
    uint64_t payload = 0;
    bool kept(bool valid, bool ready, uint64_t now) {
        const bool same = !waits || (valid && now == payload);
        waits = valid && !ready;
        payload = now;
        return same;
    }
};

VerilatedContext* single_threaded(VerilatedContext* context) {
    context->threads(1);
    context->randReset(2);  // Memories, and registers that have no reset, start as noise.
    context->randSeed(1);
    return context;
}

struct Simulator {
    VerilatedContext context;
    Vaccelerator top{single_threaded(&context)};
    uint64_t* memory;
    uint64_t base, size, latency, cycle = 0, noise = 1;
    unsigned stalls = 0;  // in 256ths
    uint64_t written = 0, lowest = UINT64_MAX, highest = 0;
    std::deque<Burst> reads, writes, answers;
    Offer read_address, write_address, write_data;
    const char* violation = nullptr;

    Simulator(uint64_t* memory, uint64_t base, uint64_t size, uint64_t latency)
        : memory(memory), base(base), size(size), latency(latency) {
        top.s_axi_awvalid = top.s_axi_wvalid = top.s_axi_arvalid = top.s_axi_bready = top.s_axi_rready = 0;
        top.m_axi_arready = top.m_axi_awready = top.m_axi_wready = top.m_axi_rvalid = top.m_axi_bvalid = 0;
        top.aresetn = 0;
        for (int edge = 0; edge < 8; ++edge) {
            top.aclk = edge & 1;
            top.eval();
        }
        top.aresetn = 1;
    }

    void require(bool holds, const char* rule) {
        if (!holds && !violation) violation = rule;
    }

    bool is_mapped(const Burst& burst) const {
        return burst.address >= base && burst.address + 8ull * burst.words <= base + size;
    }

    uint64_t* at(const Burst& burst) const { return memory + (burst.address - base) / 8; }

    Burst accept(uint32_t address, unsigned length, unsigned log_bytes, unsigned kind) {
        require(log_bytes == 3 && kind == 1 && address % 8 == 0, "a burst is not of whole, ascending words");
        require(length < kLongestBurst, "a burst has more than 16 words");
        require(address % 4096 + 8 * (length + 1) <= 4096, "a burst crosses a 4 KiB boundary");
        return Burst{address, std::min(length + 1, kLongestBurst), cycle + latency};
    }

    bool is_free() {
        if (!stalls) return true;
        noise = noise * 6364136223846793005ull + 1442695040888963407ull;
        return noise >> 56 >= stalls;
    }

    // The first half of a cycle: the memory drives its wires, and the design's settle.
    void settle() {
        top.m_axi_arready = reads.size() < kOutstanding && is_free();
        top.m_axi_awready = writes.size() + answers.size() < kOutstanding && is_free();
        top.m_axi_wready = !writes.empty() && is_free();
        if (!top.m_axi_rvalid && !reads.empty() && reads.front().due <= cycle && is_free()) {
            const Burst& burst = reads.front();
            top.m_axi_rvalid = 1;
            top.m_axi_rdata = is_mapped(burst) ? at(burst)[burst.done] : 0;
            top.m_axi_rresp = is_mapped(burst) ? 0 : kDecodeError;
            top.m_axi_rlast = burst.done + 1 == burst.words;
        }
        if (!top.m_axi_bvalid && !answers.empty() && answers.front().due <= cycle && is_free()) {
            const Burst& burst = answers.front();
            if (is_mapped(burst)) std::copy_n(burst.data, burst.words, at(burst));
            written += 8 * burst.words;
            lowest = std::min<uint64_t>(lowest, burst.address);
            highest = std::max<uint64_t>(highest, burst.address + 8ull * burst.words);
            top.m_axi_bvalid = 1;
            top.m_axi_bresp = is_mapped(burst) ? 0 : kDecodeError;
        }
        top.aclk = 0;
        top.eval();
    }

    // The second half: both sides take what was handed over.
    void rise() {
        const uint64_t read = top.m_axi_araddr | uint64_t{top.m_axi_arlen} << 32;
        const uint64_t write = top.m_axi_awaddr | uint64_t{top.m_axi_awlen} << 32;
        require(read_address.kept(top.m_axi_arvalid, top.m_axi_arready, read), "a read's address was withdrawn");
        require(write_address.kept(top.m_axi_awvalid, top.m_axi_awready, write), "a write's address was withdrawn");
        require(write_data.kept(top.m_axi_wvalid, top.m_axi_wready, top.m_axi_wdata), "a write's data was withdrawn");
        if (top.m_axi_wvalid && top.m_axi_wready) {
            Burst& burst = writes.front();
            burst.data[burst.done++] = top.m_axi_wdata;
            require(top.m_axi_wlast == (burst.done == burst.words), "WLAST is not on a burst's last word");
            require(top.m_axi_wstrb == 0xff, "a write is of part of a word");
            if (burst.done == burst.words) {
                burst.due = cycle + latency;
                answers.push_back(burst);
                writes.pop_front();
            }
        }
        if (top.m_axi_arvalid && top.m_axi_arready)
            reads.push_back(accept(top.m_axi_araddr, top.m_axi_arlen, top.m_axi_arsize, top.m_axi_arburst));
        if (top.m_axi_awvalid && top.m_axi_awready)
            writes.push_back(accept(top.m_axi_awaddr, top.m_axi_awlen, top.m_axi_awsize, top.m_axi_awburst));
        const bool took_word = top.m_axi_rvalid && top.m_axi_rready, took_answer = top.m_axi_bvalid && top.m_axi_bready;
        top.aclk = 1;
        top.eval();
        ++cycle;
        if (took_word) {
            top.m_axi_rvalid = 0;
            if (++reads.front().done == reads.front().words) reads.pop_front();
        }
        if (took_answer) {
            top.m_axi_bvalid = 0;
            answers.pop_front();
        }
    }

    // Cycles pass until the design raises its side of one of the host's handshakes. Returns RDATA at that edge.
    uint32_t shake(CData& ours, const CData& theirs) {
        ours = 1;
        for (unsigned waited = 0; waited < kRegisterCycles; ++waited) {
            settle();
            const bool met = theirs;
            const uint32_t value = top.s_axi_rdata;
            rise();
            if (met) {
                ours = 0;
                return value;
            }
        }
        require(false, "a register did not answer");
        return ours = 0;
    }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void* simulator_open(uint64_t* memory, uint32_t base, uint64_t size, uint32_t latency) {
    return new Simulator(memory, base, size, latency);
}

void simulator_close(Simulator* simulator) {
    Verilated::threadContextp(&simulator->context);  // Any thread may close it.
    delete simulator;
}

void simulator_stall(Simulator* simulator, uint32_t stalls, uint64_t seed) {
    simulator->stalls = stalls;
    simulator->noise = seed;
}

uint32_t simulator_read(Simulator* simulator, uint32_t address) {
    Vaccelerator& top = simulator->top;
    top.s_axi_araddr = address;
    simulator->shake(top.s_axi_arvalid, top.s_axi_arready);
    return simulator->shake(top.s_axi_rready, top.s_axi_rvalid);
}

void simulator_write(Simulator* simulator, uint32_t address, uint32_t value) {
    Vaccelerator& top = simulator->top;
    top.s_axi_awaddr = address;
    top.s_axi_wdata = value;
    top.s_axi_wstrb = 0xf;
    top.s_axi_wvalid = 1;
    simulator->shake(top.s_axi_awvalid, top.s_axi_awready);  // The design takes address and data together.
    top.s_axi_wvalid = 0;
    simulator->shake(top.s_axi_bready, top.s_axi_bvalid);
}

// Returns whether the design is idle.
int simulator_run(Simulator* simulator, uint64_t most_cycles) {
    for (; most_cycles && !simulator->top.idle; --most_cycles) {
        simulator->settle();
        simulator->rise();
    }
    return simulator->top.idle;
}

const char* simulator_violation(Simulator* simulator) { return simulator->violation; }

void simulator_written(Simulator* simulator, uint64_t* counts) {
    counts[0] = simulator->written;
    counts[1] = simulator->written ? simulator->highest - simulator->lowest : 0;
    simulator->written = simulator->highest = 0;
    simulator->lowest = UINT64_MAX;
}
}
#pragma GCC visibility pop
