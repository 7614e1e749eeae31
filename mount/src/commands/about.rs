//! `version`, `completions` and `man`: what the program says about itself.

use std::io::{self, Write};

use clap_complete::Shell;
use clap_mangen::Man;

use crate::{
    args::{self, Format},
    exit::{Fault, Result},
    output,
};

pub fn version(format: Format) -> Result<()> {
    if format.json {
        return output::json(
            &serde_json::json!({ "version": crate::VERSION, "commit": crate::COMMIT }),
        );
    }
    output::line(format!("{} {} (commit {})", crate::NAME, crate::VERSION, crate::COMMIT))
}

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut args::definition(), crate::NAME, &mut script);
    output::bytes(&script)
}

pub fn manual() -> Result<()> {
    let mut page = Vec::new();
    write_manual(&args::definition(), &mut page).map_err(Fault::failed)?;
    output::bytes(&page)
}

/// One page, in which a section for each command follows the mount's flags.
fn write_manual(definition: &clap::Command, page: &mut impl Write) -> io::Result<()> {
    let man = Man::new(definition.clone()).source(format!("{} {}", crate::NAME, crate::VERSION));
    man.render_title(page)?;
    man.render_name_section(page)?;
    write_overview(definition, page)?;
    man.render_options_section(page)?;
    for command in definition.get_subcommands() {
        let section = format!("Arguments of {}", command.get_name());
        let command =
            command.clone().disable_help_flag(true).mut_args(|arg| arg.help_heading(&section));
        Man::new(command).render_options_section(page)?;
    }
    write_variables(definition, page)
}

fn write_overview(definition: &clap::Command, page: &mut impl Write) -> io::Result<()> {
    writeln!(page, ".SH SYNOPSIS\n.B {}\n[\\fIFLAGS\\fR] [\\fICOMMAND\\fR]", crate::NAME)?;
    let description = definition.get_after_help().cloned().unwrap_or_default();
    writeln!(page, ".SH DESCRIPTION\n{description}\n.SH COMMANDS")?;
    for command in definition.get_subcommands() {
        let about = command.get_about().cloned().unwrap_or_default();
        writeln!(page, ".TP\n.B {}\n{about}", command.get_name())?;
    }
    Ok(())
}

fn write_variables(definition: &clap::Command, page: &mut impl Write) -> io::Result<()> {
    writeln!(page, ".SH ENVIRONMENT")?;
    for arg in definition.get_arguments() {
        if let (Some(variable), Some(flag)) = (arg.get_env(), arg.get_long()) {
            writeln!(page, ".TP\n.B {}\nStands in for --{flag}.", variable.display())?;
        }
    }
    Ok(())
}
