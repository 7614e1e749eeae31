//! The safeguards that stay with a mirror until a later run sets them otherwise.
//!
//! An agent works under `run --review`, and a launcher then tears the sandbox down with
//! `--push-local-once`. That run was never told of the review, and must not send the work.

use relayfile_syncer::config::{Config, RuleFlags, Safeguards};
use serde::{Deserialize, Serialize};

use super::Settings;
use crate::args::Flags;

/// Each is nothing where no run has set it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Choices {
    review: Option<bool>,
    /// Blank, for none.
    branch: Option<String>,
    gitignore: Option<bool>,
    ignore: Option<Vec<String>>,
    protect: Option<Vec<String>>,
}

impl Choices {
    pub fn of(flags: &Flags) -> Self {
        let (sync, safeguards) = (&flags.sync, &flags.safeguards);
        Self {
            review: flags.has("review").then_some(safeguards.review),
            branch: flags.has("branch").then(|| safeguards.branch.clone().unwrap_or_default()),
            gitignore: flags.has("gitignore").then_some(sync.gitignore),
            ignore: flags.has("ignore").then(|| sync.ignore.clone()),
            protect: flags.has("protect").then(|| safeguards.protect.clone()),
        }
    }

    /// The first flag that these ask for, and that a running mirror lacks.
    pub fn lacking(&self, config: &Config, safeguards: &Safeguards) -> Option<String> {
        let switch = |name: &str, wanted, has: bool| {
            (wanted == Some(true) && !has).then(|| format!("--{name}"))
        };
        let list = |name: &str, wanted: &Option<Vec<String>>, has: &[String]| {
            let pattern = wanted.iter().flatten().find(|it| !has.contains(it))?;
            Some(format!("--{name} {pattern}"))
        };
        switch("review", self.review, safeguards.review)
            .or_else(|| switch("gitignore", self.gitignore, config.gitignore))
            .or_else(|| list("ignore", &self.ignore, &config.ignore))
            .or_else(|| list("protect", &self.protect, &safeguards.protect))
    }
}

impl Settings {
    /// Takes from the mirror's `earlier` settings what this run has not set.
    pub(super) fn inherit(&mut self, earlier: Self) {
        let Self { config, safeguards, choices, .. } = self;
        let RuleFlags { ignore, gitignore } = earlier.config.rule_flags();
        // `--gitignore=false` outlasts the default of `run`, and the mere lack of the flag does not.
        choices.gitignore = choices.gitignore.or(earlier.choices.gitignore);
        config.gitignore = choices.gitignore.unwrap_or(config.gitignore || gitignore);
        config.ignore = choices.ignore.clone().unwrap_or(ignore);
        // A mirror that leaves its branch stays under review, since it still has the changes.
        let branch = choices.branch.clone().or(earlier.safeguards.branch);
        safeguards.branch = branch.filter(|name| !name.is_empty());
        safeguards.review =
            choices.review.unwrap_or(earlier.safeguards.review) || safeguards.branch.is_some();
        safeguards.protect = choices.protect.clone().unwrap_or(earlier.safeguards.protect);
        config.earlier_rules = Some(earlier.config.rule_flags());
        config.credential_files.extend(earlier.config.credential_files);
    }

    /// What a later run inherits.
    pub(super) fn lasting(&self) -> impl PartialEq + Default + use<> {
        let Self { config, safeguards, .. } = self;
        let files = config.credential_files.clone();
        let review = (safeguards.review, safeguards.branch.clone());
        (review, safeguards.protect.clone(), config.rule_flags(), files)
    }
}

#[cfg(test)]
mod tests {
    use crate::settings::{Settings, tests::settings};

    /// As the last of these runs has them, each having inherited from the one before.
    fn after(runs: &[&str]) -> (bool, bool, String, String) {
        let inherit = |earlier, mut later: Settings| {
            later.inherit(earlier);
            later
        };
        let runs = runs.iter().map(|line| settings(line).unwrap().remove(0));
        let Settings { config, safeguards, .. } = runs.reduce(inherit).unwrap();
        (safeguards.review, config.gitignore, config.ignore.join(" "), safeguards.protect.join(" "))
    }

    #[test]
    fn a_safeguard_stays_until_it_is_set_otherwise() {
        let all = "--review --gitignore --ignore a --ignore b --protect c";
        assert_eq!(after(&[all, "--once", ""]), (true, true, "a b".into(), "c".into()));
        let others = "--review=false --gitignore=false --ignore d --protect=";
        assert_eq!(after(&[all, others, ""]), (false, false, "d".into(), String::new()));
    }

    #[test]
    fn the_default_of_run_stays_too_and_yields_only_to_a_choice() {
        assert!(after(&["--once", "run true", "--once"]).1);
        assert!(!after(&["--gitignore=false", "--once", "run true"]).1);
    }
}
