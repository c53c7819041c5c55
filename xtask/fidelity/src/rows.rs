//! The published measurements.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use poplar_sim::{DType, Target};

pub(crate) struct Row {
    pub id: String,
    pub chip: String,
    clock_mhz: Option<f64>,
    pub workload: String,
    pub params: BTreeMap<String, String>,
    pub metric: String,
    pub value: f64,
    pub unit: String,
    /// `hardware`, `ipu_model` or `vendor_stated`.
    pub kind: String,
}

/// No field of these files holds a comma.
pub(crate) fn read(path: &Path) -> Result<Vec<Row>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let row = |line: &str| {
        let [id, chip, clock, workload, params, metric, value, unit, kind, _] =
            line.split(',').collect::<Vec<_>>()[..]
        else {
            bail!("{}: not ten fields: {line}", path.display());
        };
        let params = params.split(';').filter_map(|pair| pair.split_once('='));
        Ok(Row {
            id: id.into(),
            chip: chip.into(),
            clock_mhz: clock.parse().ok(),
            workload: workload.into(),
            params: params.map(|(key, value)| (key.into(), value.into())).collect(),
            metric: metric.into(),
            value: value.parse().with_context(|| format!("the value of {id}"))?,
            unit: unit.into(),
            kind: kind.into(),
        })
    };
    text.lines().skip(1).map(row).collect()
}

impl Row {
    pub(crate) fn text(&self, key: &str) -> &str {
        self.params.get(key).map_or("", String::as_str)
    }

    pub(crate) fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        self.text(key).parse().ok()
    }

    pub(crate) fn count(&self, key: &str) -> Result<usize> {
        self.get(key).with_context(|| format!("`{key}` is not stated"))
    }

    /// Sizes such as `7x1`, or a list such as `1+3`.
    pub(crate) fn sizes(&self, key: &str) -> Vec<usize> {
        self.text(key).split(['x', '+']).filter_map(|size| size.parse().ok()).collect()
    }

    /// Float, unless one of `keys` says half.
    pub(crate) fn dtype(&self, keys: &[&str]) -> DType {
        if keys.iter().any(|key| self.text(key) == "half") { DType::F16 } else { DType::F32 }
    }

    pub(crate) fn target(&self) -> Result<Target> {
        let mut target = Target::built_in(&self.chip)?;
        target.clock_mhz = self.clock_mhz.unwrap_or(target.clock_mhz);
        Ok(target)
    }

    /// The published value as cycles, for a run that does this much `work`: operations, bytes or examples.
    pub(crate) fn cycles(&self, work: f64) -> Result<f64> {
        let seconds = match &*self.unit {
            "cycles" => return Ok(self.value - self.get("counter_overhead_included").unwrap_or(0.0)),
            "us" => self.value / 1e6,
            "images/s" => work / self.value,
            "GB/s" => work / (self.value * 1e9),
            "TFLOP/s" => work / (self.value * 1e12),
            other => bail!("{other} is not a measure of time"),
        };
        Ok(seconds * self.target()?.clock_mhz * 1e6)
    }
}
