//! What a profile says about a scope, besides its figures.

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use super::Graph;

#[derive(Clone, Default)]
pub(crate) struct Description {
    pub kind: String,
    pub plans: IndexSet<String>,
    pub assumptions: IndexSet<String>,
    pub settings: Vec<[String; 2]>,
}

/// By outermost scope.
pub(crate) type Descriptions = FxHashMap<String, Description>;

impl Graph {
    /// Says, for the profile, what kind of operation this handle's outermost scope is.
    pub fn note_kind(&self, kind: &str) {
        self.describe(|description| description.kind = kind.into());
    }

    /// Adds a plan to those that the profile lists for this handle's outermost scope.
    pub fn note_plan(&self, plan: impl ToString) {
        let plan = plan.to_string();
        self.describe(|description| _ = description.plans.insert(plan));
    }

    /// Adds a sentence to the profile's [notes](crate::Profile::notes).
    pub fn note_assumption(&self, assumption: impl ToString) {
        self.describe(|description| _ = description.assumptions.insert(assumption.to_string()));
    }

    /// Adds to the profile's [settings](crate::Profile::settings), whatever this handle's scope.
    pub fn note_setting(&self, name: &str, value: impl ToString) {
        let setting = [name.into(), value.to_string()];
        self.state().descriptions.entry(String::new()).or_default().settings.push(setting);
    }

    /// Adds the switches that are on to the settings, with empty values.
    pub fn note_switches(&self, switches: &[(&str, bool)]) {
        for (name, _) in switches.iter().filter(|(_, is_on)| *is_on) {
            self.note_setting(name, "");
        }
    }

    fn describe(&self, change: impl FnOnce(&mut Description)) {
        change(self.state().descriptions.entry(self.scope.outermost().into()).or_default());
    }
}
