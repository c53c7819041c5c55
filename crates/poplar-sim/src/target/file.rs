//! Target files, in TOML.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::{Error, Result, Target, ensure};

const FORMAT: i64 = 1;

impl Target {
    /// Reads a target file. Keys that it leaves out come from its `base`, which defaults to `ipu2`.
    pub fn from_toml(text: &str) -> Result<Self> {
        const PLACE: &str = "target file";
        let mut given: toml::Table = text.parse().map_err(|error| Error::invalid(PLACE, error))?;
        ensure!(!given.is_empty(), PLACE, "is empty");
        if let Some(format) = given.remove("format") {
            ensure!(format.is_integer(), PLACE, "`format` must be a number, not {format}");
            ensure!(format == FORMAT.into(), PLACE, "has format {format}, but this version reads {FORMAT}");
        }
        let base = Self::built_in(given.get("base").and_then(toml::Value::as_str).unwrap_or("ipu2"))?;
        let mut keys = toml::Table::try_from(&base).map_err(|error| Error::invalid(PLACE, error))?;
        keys.insert("name".into(), format!("custom {}", base.name).into());
        for (key, value) in given {
            if !keys.contains_key(&key) {
                let nearest =
                    keys.keys().max_by_key(|known| (1e6 * strsim::jaro_winkler(known, &key)) as u32);
                let hint = nearest.map(|known| format!("; the nearest is `{known}`")).unwrap_or_default();
                return Err(Error::invalid(PLACE, format!("there is no key `{key}`{hint}")));
            }
            keys.insert(key, value);
        }
        let target: Self = keys
            .try_into()
            .map_err(|error| Error::invalid(PLACE, error.to_string().trim().replace('\n', " ")))?;
        target.validate()?;
        Ok(target)
    }

    /// Reads the target in a stored profile. The keys that are newer than the profile come from its base.
    pub(crate) fn from_stored<'de, D: Deserializer<'de>>(stored: D) -> Result<Self, D::Error> {
        let given = toml::Table::deserialize(stored)?;
        let base = given.get("base").and_then(|name| Self::built_in(name.as_str()?).ok());
        let mut keys = toml::Table::try_from(base.unwrap_or_default()).map_err(D::Error::custom)?;
        keys.extend(given);
        keys.try_into().map_err(D::Error::custom)
    }

    /// The text of a target file that [`from_toml`](Self::from_toml) reads back.
    pub fn to_toml(&self) -> Result<String> {
        let keys = toml::to_string(self).map_err(|error| Error::invalid("target", error))?;
        Ok(format!("format = {FORMAT}\n{keys}"))
    }
}
