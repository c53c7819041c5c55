//! Tests of the simulator through its public interface.

mod codelets;
mod exchanges;
mod half;
mod mappings;
mod memory;
mod merging;
mod profiles;
mod programs;
mod promises;
mod remote;
mod replicas;
mod targets;
mod views;
