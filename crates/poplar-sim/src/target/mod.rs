//! The machine that is simulated.

mod cycles;
mod file;
mod links;
mod regions;

use serde::{Deserialize, Serialize};

use crate::{DType, Error, Result, ensure};

const MAX_IPUS: usize = 256;
const MAX_TILES: usize = 1 << 20;

/// A machine of one or more IPUs. Start from a built-in one and change what you need.
///
/// Each figure is marked as *stated* by the vendor, *measured* on hardware, *fitted* to measurements, or *inferred* from such figures.
#[doc(alias = "IPUModel")]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Target {
    /// What profiles call this target.
    pub name: String,
    /// The built-in target that supplies the keys that a target file leaves out.
    pub base: String,
    /// The number of IPUs.
    pub ipus: usize,
    /// Tiles on each IPU (stated).
    pub tiles_per_ipu: usize,
    /// Memory on each tile (stated).
    pub tile_bytes: u64,
    /// The region at the start of a tile from which code can run (stated). The rest is interleaved.
    pub plain_bytes: u64,
    /// One memory element, which serves one access at a time (stated). Interleaved ones come in pairs.
    pub memory_element_bytes: u64,
    /// The last tiles of each IPU, which only pass data on, so that its transfers overlap with compute.
    pub io_tiles: usize,
    /// The tile clock (stated).
    pub clock_mhz: f64,
    /// Worker contexts that take turns on a tile (stated).
    pub workers: u64,
    /// Width of a tile's data path (stated).
    pub vector_bytes: u64,
    /// Accumulating matrix product units on a tile, each of which makes one output channel (stated).
    pub amp_units: u64,
    /// How many of them work when half inputs accumulate into float partials (inferred).
    pub amp_units_mixed: u64,
    /// How many of them take fp8 inputs (stated). With 0, even a cast of fp8 is done in software.
    pub amp_units_fp8: u64,
    /// Starting a compute set on a tile (inferred: hardware is this much slower than the vendor's estimates).
    pub launch_cycles: u64,
    /// A sync of all tiles of one IPU (inferred from the fastest measured exchange).
    pub sync_cycles: u64,
    /// The time that a word takes across the chip (fitted: the slowest of many random pairs, less the sync).
    pub exchange_latency_cycles: u64,
    /// The same between the nearest tiles (measured on ipu1).
    pub exchange_near_cycles: u64,
    /// The rate of a multicast whose receivers are all pairs of neighbours, which share a bus, as a multiple of
    /// `exchange_bytes_per_cycle` (measured on ipu1).
    pub exchange_pair_speedup: f64,
    /// What a tile can send, and at the same time receive (measured).
    pub exchange_bytes_per_cycle: f64,
    /// Starting a copy within a tile (measured, less the launch).
    pub copy_call_cycles: u64,
    /// The rate of a copy within a tile (stated).
    pub copy_bytes_per_cycle: f64,
    /// Moving on to the next run in such a copy (inferred: two addresses, a count and a branch).
    pub copy_run_cycles: u64,
    /// The same for a run that begins or ends within a word, which has to be read and merged (measured on ipu21).
    pub copy_ragged_run_cycles: u64,
    /// The rate at which a tile reduces a run of floats (measured on ipu1, else the vendor's estimate).
    pub reduce_bytes_per_cycle: f64,
    /// IPUs that share a card (stated).
    pub ipus_per_card: usize,
    /// The time of one small message between two neighbouring IPUs (measured on ipu1).
    pub link_latency_ns: f64,
    /// What each further link on its way adds to that (measured on ipu1).
    pub link_hop_ns: f64,
    /// The least that a message takes of a link (fitted to ipu1 with every tile sending one word).
    pub link_packet_bytes: u64,
    /// The rate, in each direction, between an IPU and its neighbour on the next card (measured on ipu1, else stated).
    pub link_gigabytes_per_second: f64,
    /// The same between the IPUs of one card (measured on ipu1, else inferred to be twice that too).
    pub card_gigabytes_per_second: f64,
    /// The time of one small transfer to or from the host (measured on ipu1).
    pub host_latency_ns: f64,
    /// The rate between the host and one IPU (measured on ipu1, and inferred for ipu21 from its PCIe). The others have
    /// that of their Streaming Memory, whose gateway the host's data passes too.
    pub host_gigabytes_per_second: f64,
    /// Each IPU's Streaming Memory (stated for a machine of four, and shared evenly). 0 if it has none.
    pub remote_capacity_bytes: u64,
    /// The time of one small transfer to or from it (inferred to be that of the host).
    pub remote_latency_ns: f64,
    /// The rate between it and its IPU (measured: 6.6 to 7.1 GB/s, of which this is that of a batch of one).
    pub remote_gigabytes_per_second: f64,
    /// Supervisor and worker stacks on each tile (stated, for a nearly empty graph).
    pub stack_bytes: u64,
    /// Control code on each tile before any step is added (stated, for a nearly empty graph).
    pub control_code_bytes: u64,
}

impl Default for Target {
    fn default() -> Self {
        Self::ipu2()
    }
}

impl Target {
    /// The names that [`built_in`](Self::built_in) knows.
    pub const BUILT_IN: &[&str] = &["ipu1", "ipu2", "bow", "ipu21"];

    /// One Mk2 IPU (GC200).
    pub fn ipu2() -> Self {
        Self {
            name: "ipu2".into(),
            base: "ipu2".into(),
            ipus: 1,
            tiles_per_ipu: 1472,
            tile_bytes: 638_976,
            plain_bytes: 208 << 10,
            memory_element_bytes: 16 << 10,
            io_tiles: 0,
            clock_mhz: 1325.0,
            workers: 6,
            vector_bytes: 8,
            amp_units: 16,
            amp_units_mixed: 8,
            amp_units_fp8: 0,
            launch_cycles: 82,
            sync_cycles: 90,
            exchange_latency_cycles: 174,
            exchange_near_cycles: 59,
            exchange_pair_speedup: 2.0,
            exchange_bytes_per_cycle: 4.0,
            copy_call_cycles: 206,
            copy_bytes_per_cycle: 8.0,
            copy_run_cycles: 6,
            copy_ragged_run_cycles: 20,
            reduce_bytes_per_cycle: 8.0,
            ipus_per_card: 2,
            link_latency_ns: 633.0,
            link_hop_ns: 160.0,
            link_packet_bytes: 56,
            link_gigabytes_per_second: 31.25,
            card_gigabytes_per_second: 62.5,
            host_latency_ns: 8800.0,
            host_gigabytes_per_second: 6.6,
            remote_capacity_bytes: 32 << 30,
            remote_latency_ns: 8800.0,
            remote_gigabytes_per_second: 6.6,
            stack_bytes: 3168,
            control_code_bytes: 700,
        }
    }

    /// One IPU of a kind in [`BUILT_IN`](Self::BUILT_IN).
    pub fn built_in(name: &str) -> Result<Self> {
        let ipu2 = Self { name: name.into(), base: name.into(), ..Self::ipu2() };
        match name {
            "ipu1" => Ok(Self {
                tiles_per_ipu: 1216,
                tile_bytes: 262_144,
                plain_bytes: 128 << 10,
                clock_mhz: 1600.0,
                amp_units: 8,
                reduce_bytes_per_cycle: 4.0,
                link_gigabytes_per_second: 27.7,
                card_gigabytes_per_second: 55.0,
                host_gigabytes_per_second: 5.9,
                remote_capacity_bytes: 0,
                ..ipu2
            }),
            "ipu2" => Ok(ipu2),
            "bow" => Ok(Self { clock_mhz: 1850.0, ..ipu2 }),
            "ipu21" => Ok(Self {
                clock_mhz: 1500.0,
                amp_units_fp8: 16,
                ipus_per_card: 1,
                host_gigabytes_per_second: 12.5,
                remote_capacity_bytes: 0,
                ..ipu2
            }),
            _ => Err(Error::invalid(
                format!("target `{name}`"),
                format!("is not built in; choose one of {}", Self::BUILT_IN.join(", ")),
            )),
        }
    }

    /// This target with another number of IPUs.
    pub fn with_ipus(self, ipus: usize) -> Self {
        Self { ipus, ..self }
    }

    /// This target with another number of tiles on each IPU.
    pub fn with_tiles_per_ipu(self, tiles_per_ipu: usize) -> Self {
        Self { tiles_per_ipu, ..self }
    }

    /// This target with so many of each IPU's tiles set aside for transfers.
    #[doc(alias = "numIOTiles")]
    pub fn with_io_tiles(self, io_tiles: usize) -> Self {
        Self { io_tiles, ..self }
    }

    /// Checks that every figure is in a range that can be simulated.
    pub fn validate(&self) -> Result<()> {
        let ranges = [
            ("ipus", self.ipus as f64, 1.0, MAX_IPUS as f64),
            ("tiles_per_ipu", self.tiles_per_ipu as f64, 1.0, (MAX_TILES / self.ipus.max(1)) as f64),
            ("tile_bytes", self.tile_bytes as f64, 1.0, 1e15),
            ("plain_bytes", self.plain_bytes as f64, 1.0, 1e15),
            ("memory_element_bytes", self.memory_element_bytes as f64, 0.0, 1e15),
            ("io_tiles", self.io_tiles as f64, 0.0, self.tiles_per_ipu as f64 - 1.0),
            ("clock_mhz", self.clock_mhz, 0.001, 1e6),
            ("workers", self.workers as f64, 1.0, 1024.0),
            ("vector_bytes", self.vector_bytes as f64, 1.0, 1024.0),
            ("amp_units", self.amp_units as f64, 1.0, 1024.0),
            ("amp_units_mixed", self.amp_units_mixed as f64, 1.0, 1024.0),
            ("amp_units_fp8", self.amp_units_fp8 as f64, 0.0, 1024.0),
            ("launch_cycles", self.launch_cycles as f64, 0.0, 1e9),
            ("sync_cycles", self.sync_cycles as f64, 0.0, 1e9),
            ("exchange_latency_cycles", self.exchange_latency_cycles as f64, 0.0, 1e9),
            ("exchange_bytes_per_cycle", self.exchange_bytes_per_cycle, 0.01, 1e9),
            ("exchange_near_cycles", self.exchange_near_cycles as f64, 0.0, 1e9),
            ("exchange_pair_speedup", self.exchange_pair_speedup, 1.0, 2.0),
            ("reduce_bytes_per_cycle", self.reduce_bytes_per_cycle, 0.01, 1e9),
            ("link_packet_bytes", self.link_packet_bytes as f64, 0.0, 1e6),
            ("copy_call_cycles", self.copy_call_cycles as f64, 0.0, 1e9),
            ("copy_bytes_per_cycle", self.copy_bytes_per_cycle, 0.01, 1e9),
            ("copy_run_cycles", self.copy_run_cycles as f64, 0.0, 1e6),
            ("copy_ragged_run_cycles", self.copy_ragged_run_cycles as f64, 0.0, 1e6),
            ("ipus_per_card", self.ipus_per_card as f64, 1.0, MAX_IPUS as f64),
            ("link_hop_ns", self.link_hop_ns, 0.0, 1e9),
            ("card_gigabytes_per_second", self.card_gigabytes_per_second, 0.001, 1e9),
            ("link_latency_ns", self.link_latency_ns, 0.0, 1e9),
            ("link_gigabytes_per_second", self.link_gigabytes_per_second, 0.001, 1e9),
            ("host_latency_ns", self.host_latency_ns, 0.0, 1e9),
            ("host_gigabytes_per_second", self.host_gigabytes_per_second, 0.001, 1e9),
            ("remote_capacity_bytes", self.remote_capacity_bytes as f64, 0.0, 1e18),
            ("remote_latency_ns", self.remote_latency_ns, 0.0, 1e9),
            ("remote_gigabytes_per_second", self.remote_gigabytes_per_second, 0.001, 1e9),
            ("stack_bytes", self.stack_bytes as f64, 0.0, 1e9),
            ("control_code_bytes", self.control_code_bytes as f64, 0.0, 1e9),
        ];
        for (key, value, low, high) in ranges {
            ensure!(
                (low..=high).contains(&value),
                "target",
                "`{key}` is {value}, but must be {low} to {high}"
            );
        }
        Ok(())
    }

    /// Tiles on all IPUs together.
    pub fn tiles(&self) -> usize {
        self.ipus * self.tiles_per_ipu
    }

    /// The tiles of each IPU that are not I/O tiles. They come first.
    pub fn compute_tiles(&self) -> usize {
        self.tiles_per_ipu - self.io_tiles
    }

    pub(crate) fn is_io_tile(&self, tile: u32) -> bool {
        self.io_tiles > 0 && tile as usize % self.tiles_per_ipu >= self.compute_tiles()
    }

    /// Elements that the data path carries at once.
    #[doc(alias = "getVectorWidth")]
    pub fn vector_width(&self, dtype: DType) -> usize {
        (self.vector_bytes as usize / dtype.size()).max(1)
    }

    /// Each AMP unit does one multiply-add of f32 in a cycle, four of f16 or eight of fp8 (stated).
    pub(crate) fn peak_flops_per_second(&self, dtype: DType) -> f64 {
        let per_tile = match dtype {
            DType::F16 => 8.0 * self.amp_units as f64,
            DType::F32 => 2.0 * self.amp_units as f64,
            _ => 16.0 * self.amp_units_fp8 as f64,
        };
        per_tile * self.tiles() as f64 * self.clock_mhz * 1e6
    }

    pub(crate) fn ipu_of(&self, tile: u32) -> usize {
        // Dividing is slow, and most targets have one IPU.
        if (tile as usize) < self.tiles_per_ipu { 0 } else { tile as usize / self.tiles_per_ipu }
    }
}
