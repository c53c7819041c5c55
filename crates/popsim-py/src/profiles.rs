//! Profiles and targets, which Python holds as JSON.

use std::io::Write;
use std::path::PathBuf;

use poplar_sim::{Profile, Target};
use popsim_options::invalid;
use pyo3::prelude::*;

use crate::worker::raise;

pub(crate) fn to_json(mut profile: Profile, title: &str) -> popart_ir::Result<String> {
    profile.title = title.into();
    Ok(profile.to_json()?)
}

fn shown(
    py: Python<'_>,
    json: &str,
    show: impl FnOnce(Profile) -> poplar_sim::Result<String> + Send,
) -> PyResult<String> {
    py.detach(|| show(Profile::from_json(json)?)).map_err(raise)
}

/// Checks a saved profile, and gives it in the current format.
#[pyfunction]
pub(crate) fn read_profile(py: Python<'_>, json: &str) -> PyResult<String> {
    shown(py, json, |profile| profile.to_json())
}

#[pyfunction]
pub(crate) fn summary(py: Python<'_>, json: &str) -> PyResult<String> {
    shown(py, json, |profile| Ok(popsim_report::summary(&profile)))
}

#[pyfunction]
pub(crate) fn generation_html(
    py: Python<'_>,
    answers: Vec<(String, String)>,
    prefill: &str,
    decode: &str,
) -> PyResult<String> {
    let answers = Vec::from_iter(answers.iter().map(|(name, value)| (name.as_str(), value.clone())));
    shown(py, decode, |decode| {
        Ok(popsim_report::generation_html(&answers, &Profile::from_json(prefill)?, &decode))
    })
}

#[pyfunction]
pub(crate) fn comparison(py: Python<'_>, json: &str, against: &str) -> PyResult<String> {
    shown(py, json, |profile| Ok(popsim_report::comparison(&profile, &Profile::from_json(against)?)))
}

#[pyfunction]
pub(crate) fn html(py: Python<'_>, json: &str, against: Option<&str>) -> PyResult<String> {
    shown(py, json, |profile| {
        Ok(popsim_report::html(&profile, against.map(Profile::from_json).transpose()?.as_ref()))
    })
}

#[pyfunction]
pub(crate) fn trace(py: Python<'_>, json: &str) -> PyResult<String> {
    shown(py, json, |profile| Ok(popsim_report::trace(&profile)))
}

/// Writes the file whole or not at all.
#[pyfunction]
pub(crate) fn write_text(py: Python<'_>, path: PathBuf, text: &str) -> PyResult<()> {
    py.detach(|| popart_ir::write_whole(&path, |file| file.write_all(text.as_bytes()))).map_err(raise)
}

#[pyfunction]
pub(crate) fn load_target(name: &str) -> PyResult<String> {
    Ok(serde_json::json!(popsim_options::load_target(name).map_err(raise)?).to_string())
}

#[pyfunction]
pub(crate) fn target_from_toml(text: &str) -> PyResult<String> {
    Ok(serde_json::json!(Target::from_toml(text).map_err(raise)?).to_string())
}

#[pyfunction]
pub(crate) fn target_to_toml(json: &str) -> PyResult<String> {
    let target: Target = serde_json::from_str(json).map_err(|error| raise(invalid("target", error)))?;
    target.validate().and_then(|()| target.to_toml()).map_err(raise)
}
