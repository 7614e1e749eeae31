//! A relay on loopback in front of the service, which can fall silent or be a SOCKS proxy.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use crate::scene::Scene;

pub struct Front {
    pub port: u16,
    /// A connection carries bytes only in the era in which it was made, and never in an odd one.
    era: Arc<AtomicUsize>,
}

impl Front {
    /// `greet` has each connection first.
    pub fn start(scene: &Scene, greet: fn(&mut TcpStream) -> io::Result<()>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let front = Self { port: listener.local_addr().unwrap().port(), era: Arc::default() };
        let (era, port) = (front.era.clone(), scene.service.port());
        let serve = move |mut client: TcpStream| -> io::Result<()> {
            greet(&mut client)?;
            let (service, born) = (TcpStream::connect(("127.0.0.1", port))?, era.load(SeqCst));
            for (from, to) in [(client.try_clone()?, service.try_clone()?), (service, client)] {
                let era = era.clone();
                thread::spawn(move || {
                    carry(from, to, || era.load(SeqCst) == born && born % 2 == 0)
                });
            }
            Ok(())
        };
        thread::spawn(move || listener.incoming().for_each(|client| drop(client.and_then(&serve))));
        front
    }

    /// The open connections take bytes from now on, and pass nothing. New ones work.
    pub fn fall_silent(&self) {
        self.era.store((self.era.load(SeqCst) | 1) + 1, SeqCst);
    }

    /// The same for new ones, until [`Self::fall_silent`].
    pub fn drop_everything(&self) {
        self.era.fetch_or(1, SeqCst);
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_alive: impl Fn() -> bool) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    to.set_nodelay(true)?;
    while let count @ 1.. = from.read(&mut buffer)? {
        if is_alive() {
            to.write_all(&buffer[..count])?;
        }
    }
    if is_alive() { to.shutdown(Shutdown::Write) } else { Ok(()) }
}
