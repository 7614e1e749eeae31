//! The checks that ask the service. They only read.

use jiff::{SignedDuration, Timestamp};
use relayfile_state::RemoteRoot;
use relayfile_syncer::remote::{Call, Client, Failure, Grants, Reply};

use super::Finding;
use crate::{
    exit::{Exit, Result},
    lease,
    settings::Service,
};

/// Less than a typical agent's run.
const SHORT_LIFE: SignedDuration = SignedDuration::from_mins(30);

pub async fn examine(service: &Service, roots: &[RemoteRoot]) -> Result<Vec<Finding>> {
    let client = service.client().await?;
    let token = match service.require_token() {
        Ok(()) => token(&client.grants()),
        Err(fault) => Finding::fail("token", Exit::Denied, fault),
    };
    let mut findings = vec![health(&client, &lease::server(&service.base_url)).await, token];
    for root in roots {
        // What fails for one reason is said once.
        if findings.iter().any(|finding| finding.exit != Exit::Done) {
            break;
        }
        findings.extend(examine_root(&client, root).await);
    }
    Ok(findings)
}

async fn health(client: &Client, url: &str) -> Finding {
    match client.perform(Call::Health, true, &()).await {
        Ok(Reply::Features(features)) => {
            let offers = |offered| if offered { "yes" } else { "no" };
            let (symlinks, raw) = (offers(features.symlinks), offers(features.raw_upload));
            Finding::ok(
                "service",
                format!("{url} answers; symlink-v1: {symlinks}; raw uploads: {raw}"),
            )
        }
        Err(failure) if failure.is_transient() => failed("service", &failure),
        // A gateway may keep /health to itself.
        _ => Finding::warn(
            "service",
            format!("{url} has no /health; if listing fails too, check --base-url"),
        ),
    }
}

fn token(grants: &Grants) -> Finding {
    let scopes = match grants.scopes() {
        [] => "it does not show its scopes".into(),
        scopes => format!("scopes: {}", scopes.join(" ")),
    };
    let Some(expiry) = grants.expires_at() else { return Finding::ok("token", scopes) };
    let remedy = "get a new one, or use --creds-file with a refresh token";
    match expiry.duration_since(Timestamp::now()) {
        left if left.is_negative() => {
            Finding::warn("token", format!("expired at {expiry} by this machine's clock; {remedy}"))
        }
        left if left < SHORT_LIFE => {
            Finding::warn("token", format!("expires soon, at {expiry}; {remedy}"))
        }
        _ => Finding::ok("token", format!("{scopes}; expires at {expiry}")),
    }
}

async fn examine_root(client: &Client, root: &RemoteRoot) -> Vec<Finding> {
    let listing = match listing(client, root).await {
        Ok(finding) => finding,
        Err(failure) => return vec![failed("listing", &failure)],
    };
    let (feed, socket, bulk_read) = tokio::join!(
        client.perform(Call::EventBefore { before: None }, true, &()),
        client.listen(root, None),
        client.perform(Call::BulkRead { paths: vec![root.join("file")] }, true, &()),
    );
    let bulk_read = match bulk_read {
        Ok(_) => Finding::ok("bulk-read", "offered"),
        Err(_) => Finding::ok("bulk-read", "not offered; files come by export, or one by one"),
    };
    vec![
        listing,
        writing(&client.grants(), root),
        optional(
            "events",
            feed.err(),
            "a restart lists the whole tree again; a token with fs:read may read the feed",
        ),
        optional(
            "websocket",
            socket.err(),
            "changes arrive by polling; let WebSocket upgrades through any proxy",
        ),
        bulk_read,
    ]
}

async fn listing(client: &Client, root: &RemoteRoot) -> Result<Finding, Failure> {
    let top_level = Call::Tree { path: root.as_str().into(), depth: 1, cursor: None };
    Ok(match client.perform(top_level, true, &()).await? {
        Reply::Page(page) if page.entries.is_empty() => Finding::warn(
            "listing",
            format!("{root} is empty; if it should not be, check --remote-path and --workspace"),
        ),
        _ => Finding::ok("listing", format!("{root} can be listed")),
    })
}

fn writing(grants: &Grants, root: &RemoteRoot) -> Finding {
    if grants.may_write(&root.join("file")) {
        return Finding::ok("writing", format!("the token's scopes allow writing in {root}"));
    }
    Finding::warn(
        "writing",
        format!("the scopes do not cover all of {root}; to upload, ask for fs:write"),
    )
}

fn optional(check: &'static str, failure: Option<Failure>, consequence: &str) -> Finding {
    failure.map_or_else(
        || Finding::ok(check, "works"),
        |failure| Finding::warn(check, format!("{failure}; {consequence}")),
    )
}

fn failed(check: &'static str, failure: &Failure) -> Finding {
    Finding::fail(check, failure.verdict().into(), failure)
}
