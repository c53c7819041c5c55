//! Tests of the simulator through its public interface.

mod codelets;
mod half;
mod joined;
mod mappings;
mod profiles;
mod programs;
mod promises;
mod replicas;
mod targets;
mod views;
