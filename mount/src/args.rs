//! The command line and the environment, as one [`Invocation`].
//!
//! Launchers speak Go's flag syntax, so the words are first respelled as clap expects them, and
//! variables join them as further flags. Nothing here touches the disk.

mod command;
mod environment;
mod flags;
mod help;
mod syntax;
pub mod values;

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, error::ErrorKind};
pub use command::*;
pub use flags::*;
use syntax::{Flag, Words};

/// The flags that say which mirror a command is about and how it may speak; the rest shape a mount.
const COMMON_FLAGS: [&str; 6] =
    ["local-dir", "token", "token-file", "creds-file", "log-format", "log-level"];

#[derive(Debug)]
pub struct Invocation {
    pub flags: Flags,
    pub command: Option<Command>,
    /// Whether the command has `--json`.
    pub is_json: bool,
    /// The mount's flags that stood on the command line, as opposed to coming from variables.
    pub typed: Vec<String>,
    /// For the log, once there is one.
    pub warnings: Vec<String>,
}

/// Every flag and command, for help, completions and the manual.
pub fn definition() -> clap::Command {
    // A variable's value may be a token.
    Cli::command().mut_args(|arg| arg.hide_env_values(true).next_line_help(true))
}

/// Reads `words`, which follow the program's name. A request for help comes back as an error.
pub fn parse(
    words: impl IntoIterator<Item = OsString>,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Result<Invocation, clap::Error> {
    let definition = definition();
    let mut words = Words::read(&definition, words)?;
    let typed = words.mount_flags.iter().map(|flag| flag.name.clone());
    let typed = typed.filter(|name| !COMMON_FLAGS.contains(&name.as_str())).collect();
    let warnings = if words.only_describe() {
        Vec::new()
    } else {
        environment::add(&definition, &mut words, variable)?
    };

    let given = words.mount_flags.iter().map(|flag| flag.name.clone()).collect();
    // An agent's builds and virtual environments are what a project's ignore files name.
    if words.names_command("run") && !words.has("gitignore") {
        words.mount_flags.push(Flag::on("gitignore"));
    }
    let definition =
        if words.has("h") { definition.override_help(help::SUMMARY) } else { definition };

    // Help names each flag's variable, but clap must not read them: its rules are not Go's.
    let mut parser =
        if words.ask_for_help() { definition } else { definition.mut_args(|arg| arg.env(None)) };
    let matches = parser.try_get_matches_from_mut(words.respell())?;
    let Cli { flags, command } = Cli::from_arg_matches(&matches)?;
    let flags = Flags { given, ..flags };
    if command.is_some() && flags.one_shot().is_some() {
        return Err(parser.error(
            ErrorKind::ArgumentConflict,
            "a command cannot be combined with a one-shot mode",
        ));
    }
    // Other commands work on a mount that has its own flags.
    let mounts = matches!(command, None | Some(Command::Run(_)));
    if let Some(fault) = flags.cache_fault().filter(|_| mounts) {
        return Err(parser.error(ErrorKind::ArgumentConflict, fault));
    }
    let json = matches.subcommand().and_then(|(_, own)| own.try_get_one("json").ok()?);
    Ok(Invocation { flags, command, is_json: json == Some(&true), typed, warnings })
}

#[cfg(test)]
pub(crate) mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    pub fn parse_line(line: &str, variables: &[(&str, &str)]) -> Result<Invocation, clap::Error> {
        let variable = |name: &str| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
        };
        parse(line.split_whitespace().map(Into::into), variable)
    }

    fn flags(line: &str, variables: &[(&str, &str)]) -> Flags {
        parse_line(line, variables).unwrap().flags
    }

    fn refusal(line: &str, variables: &[(&str, &str)]) -> String {
        let error = parse_line(line, variables).unwrap_err();
        assert_eq!(error.exit_code(), 2, "{line}");
        error.to_string()
    }

    #[test]
    fn the_definition_is_consistent() {
        definition().debug_assert();
    }

    #[test]
    fn one_dash_or_two_and_a_space_or_an_equals_sign_mean_the_same() {
        for line in
            ["--timeout 1m30s", "-timeout 90s", "--timeout=1.5m", "-timeout=1s -timeout=90000ms"]
        {
            assert_eq!(flags(line, &[]).service.timeout, Duration::from_secs(90), "{line}");
        }
    }

    #[test]
    fn a_value_may_begin_with_a_dash() {
        let flags = flags("--bootstrap-max-files-per-cycle -1 --token -x", &[]);
        assert_eq!(
            (flags.pace.bootstrap_max_files_per_cycle, flags.service.token),
            (-1, Some("-x".parse().unwrap()))
        );
    }

    #[test]
    fn switches_take_gos_booleans_and_the_last_one_wins() {
        for (line, on) in [
            ("-once", true),
            ("--once=T", true),
            ("--once=0", false),
            ("--once -once=False", false),
        ] {
            assert_eq!(flags(line, &[]).modes.once, on, "{line}");
        }
        for (line, on) in [("", true), ("--websocket", true), ("-websocket=false", false)] {
            assert_eq!(flags(line, &[]).service.websocket, on, "{line}");
        }
    }

    #[test]
    fn a_flag_beats_its_variable_even_to_turn_it_off() {
        let variables = [("RELAYFILE_LAZY_REPOS", "1"), ("RELAYFILE_WORKSPACE", "env")];
        let given = flags("--lazy-repos=false --workspace flag", &variables);
        assert_eq!(
            (given.sync.lazy_repos, given.service.workspace.as_deref()),
            (false, Some("flag"))
        );
        let inherited = flags("", &variables);
        assert_eq!(
            (inherited.sync.lazy_repos, inherited.service.workspace.as_deref()),
            (true, Some("env"))
        );
    }

    #[test]
    fn a_blank_variable_or_text_value_is_unset() {
        let flags = flags(
            "--state-file=",
            &[("RELAYFILE_TOKEN", " "), ("RELAYFILE_MOUNT_TOKEN", "second")],
        );
        assert_eq!(
            (flags.place.state_file, flags.service.token),
            (None, Some("second".parse().unwrap()))
        );
    }

    #[test]
    fn a_malformed_number_in_a_variable_warns_and_the_default_applies() {
        let invocation = parse_line("", &[("RELAYFILE_MOUNT_INTERVAL", "5")]).unwrap();
        assert_eq!(invocation.flags.pace.interval, Duration::from_secs(30));
        assert!(
            invocation.warnings[0].contains("RELAYFILE_MOUNT_INTERVAL"),
            "{:?}",
            invocation.warnings
        );
    }

    #[test]
    fn a_misspelt_sync_mode_never_falls_back_to_uploading() {
        assert!(
            refusal("", &[("RELAYFILE_MOUNT_SYNC_MODE", "pullonly")])
                .contains("RELAYFILE_MOUNT_SYNC_MODE")
        );
    }

    #[test]
    fn the_root_variable_counts_only_when_nothing_else_names_a_root() {
        let variables = [("RELAYFILE_REMOTE_PATH", "/env")];
        assert_eq!(flags("", &variables).place.remote_path[0].as_str(), "/env");
        assert!(flags("--paths-file roots", &variables).place.remote_path.is_empty());
    }

    #[test]
    fn bad_arguments_are_named_with_a_suggestion() {
        for (line, expected) in [
            ("-local-dri /x", "--local-dir"),
            ("flsh", "flush"),
            ("--interval 5", "such as 5s"),
            ("--mode fsue", "fuse"),
            ("--ignore *.[log", "unclosed"),
            ("--once=yes", "--once"),
            ("--websocket false", "--websocket=false"),
            ("--workspace", "--workspace"),
            ("--once --push-local-once", "cannot be used with"),
            ("--max-cycles 1", "--once"),
            ("--metrics-addr 0.0.0.0:9100", "loopback"),
            ("--once flush", "one-shot"),
            ("flush --tiemout 1s", "--timeout"),
        ] {
            let message = refusal(line, &[]);
            assert!(message.contains(expected), "{line}: {message}");
        }
    }

    #[test]
    fn a_stray_word_never_starts_a_daemon() {
        for line in ["mount", "--workspace ws stray", "-- stray", "-", "--once true"] {
            refusal(line, &[]);
        }
    }

    #[test]
    fn a_command_takes_flags_on_either_side_and_keeps_its_own_timeout() {
        let invocation =
            parse_line("-timeout 3s flush --state-dir /s", &[("RELAYFILE_MOUNT_TIMEOUT", "9s")])
                .unwrap();
        let Some(Command::Flush(flush)) = invocation.command else { panic!("not a flush") };
        assert_eq!(flush.work.timeout, Some(Duration::from_secs(3)));
        assert_eq!(invocation.flags.service.timeout, Duration::from_secs(9));
        assert_eq!(invocation.typed, ["state-dir"]);
    }

    #[test]
    fn help_answers_the_launchers_probes_whatever_the_environment() {
        let help = parse_line("-help", &[("RELAYFILE_MOUNT_MODE", "wrong")]).unwrap_err();
        assert_eq!(help.kind(), ErrorKind::DisplayHelp);
        for probe in
            ["flush-outbox-once", "push-local-once", "paths-file", "RELAYFILE_MOUNT_TIMEOUT"]
        {
            assert!(help.to_string().contains(probe), "{probe}");
        }
    }

    #[test]
    fn the_short_help_fits_one_screen_and_the_long_one_opens_with_examples() {
        let help = |line| parse_line(line, &[]).unwrap_err().to_string();
        let short = help("-h");
        assert!(short.lines().count() <= 24 && short.lines().all(|line| line.len() <= 80));
        for command in definition().get_subcommands().map(clap::Command::get_name) {
            let is_rare = ["version", "completions", "man"].contains(&command);
            assert!(is_rare || short.contains(command), "{command}");
        }
        assert_eq!(help("--help").lines().nth(2), Some("Examples:"));
        assert!(help("flush -h").contains("--delivered"));
    }

    #[test]
    fn run_leaves_the_commands_words_alone_and_obeys_gitignore_unless_told_not_to() {
        for line in ["run --timeout 3s -- ls --timeout -h", "--timeout 3s run ls --timeout -h"] {
            let Invocation { flags, command, .. } = parse_line(line, &[]).unwrap();
            let Some(Command::Run(run)) = command else { panic!("not a run") };
            assert_eq!(run.command, ["ls", "--timeout", "-h"]);
            assert!(flags.sync.gitignore && flags.service.timeout == Duration::from_secs(3));
        }
        assert!(!flags("run --gitignore=false ls", &[]).sync.gitignore);
        assert!(!flags("run ls", &[("RELAYFILE_MOUNT_GITIGNORE", "0")]).sync.gitignore);
        assert!(refusal("run", &[]).contains("COMMAND"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_words_cause_a_panic(
            words in prop::collection::vec("-{0,3}(once|timeout|umask|ready|help|max-delete|)(=.{0,4})?|.{0,6}", 0..5),
        ) {
            if let Err(error) = parse(words.into_iter().map(Into::into), |_| None) {
                prop_assert!([0, 2].contains(&error.exit_code()));
            }
        }
    }
}
