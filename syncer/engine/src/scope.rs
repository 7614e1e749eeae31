//! Which paths a mirror holds, which it fetches only on demand, and which it leaves alone.

use std::collections::BTreeSet;

use relayfile_state::{
    RelPath,
    coverage::{Coverage, Terms},
};

use crate::{
    config::{Config, Face},
    conventions::Conventions,
    patterns::Patterns,
};

#[derive(Debug, Clone, Default)]
pub struct Scope {
    coverage: Coverage,
    lazy: Patterns,
    repositories: Patterns,
    excluded: Patterns,
    /// The names of files of ignore rules, which are needed as soon as their directory is listed.
    rule_files: &'static [&'static str],
    /// Plain files cannot be asked for by opening them.
    is_plain: bool,
    /// Only a whole listing shows which copy of a cloned repository's file is live.
    is_clone: bool,
    pins: BTreeSet<RelPath>,
    conventions: Conventions,
}

impl Scope {
    /// The error names the pattern at fault.
    pub fn new(
        config: &Config,
        coverage: &Coverage,
        conventions: Conventions,
    ) -> Result<Self, String> {
        Ok(Self {
            lazy: Patterns::new(&coverage.lazy)?,
            excluded: Patterns::new(&coverage.exclude)?,
            coverage: coverage.clone(),
            ..Self::of(config, conventions)
        })
    }

    /// With no patterns but those that `config` implies.
    pub fn of(config: &Config, conventions: Conventions) -> Self {
        let pattern =
            (conventions.repositories_below)(config.root.as_str()).filter(|_| config.lazy_repos);
        Self {
            // The pattern is one of five, all sound.
            repositories: Patterns::new(pattern.as_slice()).unwrap_or_default(),
            rule_files: &[".relayignore", ".gitignore"][..1 + usize::from(config.gitignore)],
            is_plain: config.face == Face::Plain,
            is_clone: (conventions.is_clone)(&config.root),
            conventions,
            ..Self::default()
        }
    }

    pub fn conventions(&self) -> &Conventions {
        &self.conventions
    }

    pub fn coverage(&self) -> &Coverage {
        &self.coverage
    }

    pub fn terms(&self) -> Terms {
        let Coverage { lazy, exclude, .. } = self.coverage.clone();
        Terms { lazy, exclude, pins: self.pins.clone() }
    }

    pub fn has_lazy(&self) -> bool {
        !self.lazy.is_empty() || !self.repositories.is_empty()
    }

    pub fn is_partial(&self) -> bool {
        self.has_lazy() || !self.excluded.is_empty()
    }

    /// Whether a listing may leave directories out.
    pub fn prunes(&self) -> bool {
        self.is_partial() && !self.is_clone
    }

    /// Pinned or not.
    pub fn is_lazy(&self, file: &RelPath) -> bool {
        self.is_in_lazy_repository(file)
            || (self.lazy.matches(file) && !self.rule_files.contains(&file.name()))
    }

    /// Whether the file counts against `--cache-max-size`.
    pub fn is_cached(&self, file: &RelPath) -> bool {
        self.coverage.cache_max_bytes.is_some() && self.is_lazy(file)
    }

    pub fn is_in_lazy_repository(&self, file: &RelPath) -> bool {
        self.repositories.matches(file)
    }

    /// Whether the file is fetched only when somebody asks for it.
    pub fn waits_for_demand(&self, file: &RelPath) -> bool {
        self.is_lazy(file) && !self.is_pinned(file)
    }

    /// Whether nothing in the directory is fetched unasked, but for what is pinned further down.
    pub fn is_lazy_dir(&self, dir: &RelPath) -> bool {
        (self.lazy.covers(dir) || self.repositories.covers(dir)) && !self.is_pinned(dir)
    }

    /// Whether an event that announces the lazy file has it fetched.
    pub fn fetches_announced(&self, file: &RelPath) -> bool {
        self.is_plain && self.is_in_lazy_repository(file)
    }

    pub fn excludes(&self, file: &RelPath) -> bool {
        self.excluded.matches(file)
    }

    pub fn excludes_dir(&self, dir: &RelPath) -> bool {
        self.excluded.covers(dir)
    }

    /// Whether the disk has no copy of the file that counts, and need have none.
    pub fn leaves_out(&self, file: &RelPath, is_absent: impl FnOnce() -> bool) -> bool {
        self.excludes(file) || (self.is_lazy(file) && is_absent())
    }

    /// Whether a pattern singles out directories below this one, so that its children are best listed apart.
    pub fn forks_at(&self, dir: &RelPath) -> bool {
        [&self.lazy, &self.repositories, &self.excluded].iter().any(|it| it.forks_at(dir))
    }

    /// Returns whether that is new. Pins are stored with the patterns, so `--lazy-repos` alone has none.
    pub fn pin(&mut self, path: &RelPath) -> bool {
        let counts = !self.coverage.lazy.is_empty() || self.coverage.cache_max_bytes.is_some();
        let is_new = counts && !self.is_pinned(path);
        if is_new {
            self.pins.extract_if(path.below(), |_| true).for_each(drop);
            self.pins.insert(path.clone());
        }
        is_new
    }

    pub fn pin_count(&self) -> usize {
        self.pins.len()
    }

    pub fn is_pinned(&self, path: &RelPath) -> bool {
        let mut tops = path.ancestors().chain([path.clone()]);
        !self.pins.is_empty() && (self.pins.contains("") || tops.any(|it| self.pins.contains(&it)))
    }

    pub fn has_pins_below(&self, dir: &RelPath) -> bool {
        self.pins.range(dir.below()).next().is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use relayfile_state::RemoteRoot;

    use super::*;

    fn path(text: &str) -> RelPath {
        RelPath::new(text).unwrap()
    }

    fn config(root: &str) -> Config {
        Config::new("ws".into(), RemoteRoot::new(root).unwrap(), "/m".into(), "/s".into())
    }

    fn lazy(patterns: &str) -> Scope {
        let lazy = patterns.split(' ').map(String::from).collect();
        Scope::new(&config("/"), &Coverage { lazy, ..Coverage::default() }, Conventions::default())
            .unwrap()
    }

    #[test]
    fn a_directory_is_lazy_where_all_that_it_could_hold_is() {
        for (patterns, expected) in [
            ("**", [true, true, true, true]),
            ("data/**", [false, true, true, false]),
            ("./data/*", [false, true, true, false]),
            ("data", [false, true, true, true]),
            ("*.bin", [false, false, false, false]),
            ("** !src/**", [false, true, true, false]),
            ("data/ !*.md", [false, false, false, false]),
        ] {
            let scope = lazy(patterns);
            let found = ["", "data", "data/x", "src/data"].map(|it| scope.is_lazy_dir(&path(it)));
            assert_eq!(found, expected, "{patterns}");
        }
    }

    #[test]
    fn a_listing_forks_only_on_the_way_to_what_is_singled_out() {
        let scope = lazy("a/*/c/**");
        let found = ["", "a", "a/b", "a/b/d", "z"].map(|dir| scope.forks_at(&path(dir)));
        assert_eq!(found, [true, true, true, false, false]);
    }

    #[test]
    fn a_pin_makes_its_subtree_an_ordinary_one() {
        let mut scope = lazy("**");
        assert!(scope.pin(&path("a/b")) && scope.pin(&path("a")) && !scope.pin(&path("a/c")));
        assert_eq!(["a/x", "ab"].map(|file| scope.waits_for_demand(&path(file))), [false, true]);
        assert_eq!((scope.pin_count(), scope.is_lazy_dir(&path("a/d"))), (1, false));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_lazy_directory_can_hold_a_file_that_is_not(
            patterns in r"(!?/?(a|b|\*|\*\*|\?)(/(a|b|\*|\*\*)){0,2}/? ){1,3}",
            file in "([ab]/){0,3}(a|b|long)",
        ) {
            let (scope, file) = (lazy(patterns.trim_end()), path(&file));
            let mut dirs = file.ancestors().chain([RelPath::root()]);
            prop_assert!(scope.is_lazy(&file) || !dirs.any(|dir| scope.is_lazy_dir(&dir)));
        }
    }
}
