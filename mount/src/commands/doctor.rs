//! `doctor`: looks at everything that a mount depends on, and leaves all of it as it was.

mod machine;
mod platform;
mod service;

use std::fmt::Display;

use serde::Serialize;

use super::Context;
use crate::{
    args::{Flags, Format},
    exit::{Exit, Result},
    off_runtime, output,
    settings::{self, Service, Settings},
};

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    result: Health,
    /// For anything but `ok`, it ends with the remedy.
    detail: String,
    #[serde(skip)]
    exit: Exit,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Health {
    Ok,
    /// A mount works, with something missing.
    Warn,
    Fail,
}

impl Finding {
    fn ok(check: &'static str, detail: impl Display) -> Self {
        Self { check, result: Health::Ok, detail: detail.to_string(), exit: Exit::Done }
    }

    fn warn(check: &'static str, detail: impl Display) -> Self {
        Self { result: Health::Warn, ..Self::ok(check, detail) }
    }

    fn fail(check: &'static str, exit: Exit, detail: impl Display) -> Self {
        Self { result: Health::Fail, exit, ..Self::ok(check, detail) }
    }

    fn print(&self, format: Format) -> Result<()> {
        let result = match self.result {
            Health::Ok => "ok",
            Health::Warn => "WARN",
            Health::Fail => "FAIL",
        };
        if format.json {
            output::json(self)
        } else {
            output::line(format!("{result:<6}{:<11}{}", self.check, self.detail))
        }
    }
}

pub async fn run(context: &Context, format: Format) -> Result<Exit> {
    let mirrors = mirrors(context).await;
    let examined = match &mirrors {
        Ok(mirrors) => examine_service(&context.flags, mirrors).await,
        Err(fault) => Err(fault.clone()),
    };
    let mut findings =
        examined.unwrap_or_else(|fault| vec![Finding::fail("settings", fault.exit, fault)]);
    let (mirrors, mode) = (mirrors.unwrap_or_default(), context.flags.mode());
    findings.extend(off_runtime(move || machine::examine(&mirrors, mode)).await);
    findings.iter().try_for_each(|finding| finding.print(format))?;
    Ok(findings.iter().map(|finding| finding.exit).max().unwrap_or_default())
}

/// The mirrors that exist, or else those that the flags would make. None, when only a service is named.
async fn mirrors(context: &Context) -> Result<Vec<Settings>> {
    let flags = &context.flags;
    match context.mirrors().await {
        Ok(found) => {
            context.warn_of_unused_flags();
            found.all.into_iter().map(|target| target.settings).collect()
        }
        Err(_) if flags.place.local_dir.is_none() => Ok(Vec::new()),
        // With no workspace named, the user meant a mirror that exists.
        Err(absent) if flags.service.workspace.is_none() => Err(absent),
        Err(_) => Settings::from_flags(flags),
    }
}

async fn examine_service(flags: &Flags, mirrors: &[Settings]) -> Result<Vec<Finding>> {
    match mirrors.first() {
        Some(first) => {
            let roots: Vec<_> = mirrors.iter().map(|mirror| mirror.config.root.clone()).collect();
            service::examine(&first.service, &roots).await
        }
        None => {
            service::examine(&Service::from_flags(flags)?, &settings::roots(&flags.place)?).await
        }
    }
}
