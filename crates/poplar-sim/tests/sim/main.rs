//! Tests of the simulator through its public interface.

mod codelets;
mod half;
mod mappings;
mod merging;
mod profiles;
mod programs;
mod promises;
mod replicas;
mod targets;
mod views;
