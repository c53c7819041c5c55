//! Checks the Python package as its users get it, and with it the report in a browser.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::python::environment;
use crate::shell::{command, root, run, target_dir};

const TOOLS: &[&str] = &[
    "maturin==1.16.0",
    "ruff==0.17.8",
    "mypy==2.5.0",
    "pytest==9.2.0",
    "numpy==2.4.6",
    "pandas==3.1.2",
    "matplotlib==3.11.2",
    "onnx==1.24.0",
    "onnxruntime==1.32.0",
    "playwright==1.66.1",
    "scipy==1.17.1",
    "ray==2.61.0",
    "nbclient==0.11.0",
    "ipykernel==7.4.0",
];
const EXPORT_TOOLS: &[&str] = &[
    "pytest==9.2.0",
    "onnx==1.24.0",
    "onnxruntime==1.32.0",
    "onnxscript==0.7.2",
    "transformers==4.57.6",
    "peft==0.22.0",
    "optimum-onnx==0.1.0",
];
const ESLINT: &[&str] = &["eslint@9", "@eslint/js@9", "globals@16"];

pub(crate) fn check(pytorch: Option<&Path>) -> Result<()> {
    let (python, wheels) = (environment("check", TOOLS)?, target_dir().join("python/wheels"));
    run(python().args(["-m", "ruff", "check", "--no-cache", "xtask", "crates", "fuzz/seeds.py"]))?;
    run(python().args([
        "-m",
        "ruff",
        "format",
        "--check",
        "--no-cache",
        "xtask",
        "crates",
        "fuzz/seeds.py",
    ]))?;
    run(python()
        .args(["-m", "mypy", "--strict", "--ignore-missing-imports", "--cache-dir"])
        .arg(target_dir().join("mypy"))
        .args(["xtask", "fuzz/seeds.py", "crates/popsim-py/python", "crates/popsim-py/examples"]))?;
    lint_page()?;

    // The dev profile shares its build with the tests.
    let _ = fs::remove_dir_all(&wheels);
    let manifest = ["--manifest-path", "crates/popsim-py/Cargo.toml"];
    run(python()
        .args(["-m", "maturin", "build", "--locked", "--profile", "dev", "--out"])
        .arg(&wheels)
        .args(manifest))?;
    let wheel = wheels.read_dir()?.next().context("maturin made no wheel")??.path();
    alone_in_a_fresh_environment(&wheel)?;
    run(python()
        .args([
            "-m",
            "pip",
            "install",
            "--quiet",
            "--disable-pip-version-check",
            "--force-reinstall",
            "--no-deps",
        ])
        .arg(&wheel))?;
    run(python()
        .args(["-m", "mypy.stubtest", "--ignore-disjoint-bases", "popsim._native"])
        .current_dir(target_dir()))?;
    run(python().args(["-m", "pytest", "--quiet", "-p", "no:cacheprovider", "crates/popsim-py/tests"]))?;
    pytorch.map_or(Ok(()), |python| compare_with_pytorch(python, &wheel))
}

fn compare_with_pytorch(python: &Path, wheel: &Path) -> Result<()> {
    let install = || {
        let mut pip = command(python);
        pip.args([
            "-m",
            "pip",
            "install",
            "--quiet",
            "--disable-pip-version-check",
            "--root-user-action=ignore",
        ]);
        pip
    };
    run(install().args(EXPORT_TOOLS))?;
    run(install().args(["--force-reinstall", "--no-deps"]).arg(wheel))?;
    run(command(python).args([
        "-m",
        "pytest",
        "--quiet",
        "-p",
        "no:cacheprovider",
        "crates/popsim-py/pytorch_tests",
    ]))
}

/// The wheel must bring all that it needs.
fn alone_in_a_fresh_environment(wheel: &Path) -> Result<()> {
    let _ = fs::remove_dir_all(target_dir().join("python/fresh"));
    let python = environment("fresh", &[&wheel.to_string_lossy()])?;
    run(python().args(["-c", "import popsim; assert popsim.plan_sparse(64, 64, 4, 0.1).fits"]))
}

/// The page's scripts share one scope, so they are linted as one.
fn lint_page() -> Result<()> {
    let page = root().join("crates/popsim-report/page");
    let folder = target_dir().join("eslint");
    if !folder.join("node_modules/.bin/eslint").exists() {
        run(command("npm")
            .args(["install", "--silent", "--no-audit", "--no-fund", "--prefix"])
            .arg(&folder)
            .args(ESLINT))?;
    }
    let mut files = page.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "js"));
    files.sort();
    fs::write(folder.join("page.js"), files.iter().map(fs::read_to_string).collect::<Result<String, _>>()?)?;
    fs::copy(root().join("xtask/eslint.config.mjs"), folder.join("eslint.config.mjs"))?;
    run(command(folder.join("node_modules/.bin/eslint")).arg("page.js").current_dir(&folder))
}
