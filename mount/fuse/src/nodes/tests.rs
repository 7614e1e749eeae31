use std::{fs::File, path::Path};

use super::*;

/// The attributes of a new file, or with `None` those of a directory.
fn stat(links: Option<u32>) -> (Stat, File) {
    let file = if links.is_some() { tempfile::tempfile() } else { File::open("/") }.unwrap();
    let mut stat = Stat::of(&file).unwrap();
    stat.attr.nlink = links.unwrap_or(2);
    (stat, file)
}

fn at(name: &str) -> Name {
    Name::new(INodeNo::ROOT, name.as_ref())
}

fn table() -> Nodes {
    Nodes::new(&stat(None).0)
}

#[test]
fn a_new_revision_is_a_new_node_and_a_hard_link_is_not() {
    let (mut nodes, (first, _open), (second, _)) = (table(), stat(Some(2)), stat(Some(1)));
    let ino = nodes.enter(&at("a"), &first).attr.ino;
    assert_eq!(nodes.enter(&at("link"), &first).attr.ino, ino);
    assert_ne!(nodes.enter(&at("a"), &second).attr.ino, ino);
    assert_eq!(nodes.path(ino).unwrap(), Path::new("link"));
}

#[test]
fn a_reused_inode_number_under_another_name_is_another_node() {
    let (mut nodes, (reused, _)) = (table(), stat(Some(1)));
    let ino = nodes.enter(&at("removed"), &reused).attr.ino;
    assert_ne!(nodes.enter(&at("created"), &reused).attr.ino, ino);
    assert_eq!(nodes.places(ino), [Path::new("removed")]);
}

#[test]
fn a_gap_keeps_its_number_when_its_file_arrives() {
    let (mut nodes, (file, _)) = (table(), stat(Some(1)));
    let gap = Stat { identity: None, attr: FileAttr { ino: INodeNo(0), ..file.attr } };
    let ino = nodes.enter(&at("a"), &gap).attr.ino;
    let node = nodes.enter(&at("a"), &file);
    assert_eq!((node.attr.ino, node.is_gap()), (ino, false));
}

#[test]
fn what_the_kernel_forgets_leaves_nothing_behind() {
    let (mut nodes, (file, _)) = (table(), stat(Some(2)));
    let ino = nodes.enter(&at("a"), &file).attr.ino;
    nodes.enter(&at("b"), &file);
    nodes.rename(&at("a"), &at("c"), false);
    nodes.forget(ino, 1);
    assert_eq!(nodes.child(&at("c")), Some(ino));
    nodes.forget(ino, 1);
    assert_eq!(
        (nodes.nodes.len(), nodes.by_identity.len(), nodes.cached_names(INodeNo::ROOT).len()),
        (1, 0, 0)
    );
}

#[test]
fn a_node_that_stands_for_its_successor_leaves_nothing_behind() {
    let (mut nodes, (first, _open), (second, _)) = (table(), stat(Some(1)), stat(Some(1)));
    let ino = nodes.enter(&at("a"), &first).attr.ino;
    nodes.succeed(ino, &second);
    assert!(nodes.claim(ino, &second));
    nodes.forget(ino, 1);
    assert!(nodes.by_identity.is_empty());
}

#[test]
fn only_a_change_past_the_mount_outdates_the_cache() {
    let (file, _) = stat(Some(1));
    let sized = |size| FileAttr { size, ..file.attr };
    let mut node = Node::new(&file);
    node.begin_change(&file.attr);
    assert!(!node.take_outdated(&sized(1)));
    node.end_change(&sized(1));
    assert!(!node.take_outdated(&sized(1)));

    // Size 2 came from elsewhere, and a change of our own must not hide that.
    node.begin_change(&sized(2));
    node.end_change(&sized(3));
    assert!(node.take_outdated(&sized(3)));
    assert!(!node.take_outdated(&sized(3)));
}

#[test]
fn a_miss_that_cannot_be_recorded_is_not_cached() {
    let (mut nodes, ttl) = (table(), Duration::from_secs(3600));
    let cached = (0..2 * MAX_MISSES)
        .filter(|number| nodes.miss(&at(&number.to_string()), ttl) == ttl)
        .count();
    assert_eq!(cached, MAX_MISSES);
    assert!(nodes.take_miss(&at("0")));
}
