//! Sends that never wait: a thread for each receiver takes the messages, and waits in the sender's place.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::call::Call;
use super::error::{OrSystem, Result};
use super::group::{Direction, Group};
use super::health::Waiting;
use super::wait::Waiter;
use crate::sync::lock;

/// The messages of one rank that are on their way. Dropping it waits until they have left, or the world has failed.
pub(super) struct Outbox {
    group: Arc<Group>,
    /// The thread that will wait for them.
    owner: Waiter,
    /// For each rank, made on first use.
    couriers: Mutex<Vec<Option<Courier>>>,
}

struct Courier {
    messages: Sender<(Call, Vec<u8>)>,
    thread: JoinHandle<()>,
}

impl Outbox {
    pub fn new(group: Arc<Group>, owner: Waiter) -> Self {
        Self { couriers: Mutex::new(group.members.iter().map(|_| None).collect()), group, owner }
    }

    pub fn post(&self, call: Call, message: Vec<u8>, to: usize) -> Result<()> {
        self.group.check_peer(to)?;
        let courier = match &mut lock(&self.couriers)[to] {
            Some(courier) => courier.messages.clone(),
            vacant => vacant.insert(Courier::start(self.group.clone(), to)?).messages.clone(),
        };
        // A courier ends early only when the world has failed.
        let _ = courier.send((call, message));
        self.group.world.health.check()
    }
}

impl Courier {
    fn start(group: Arc<Group>, to: usize) -> Result<Self> {
        let (messages, queue) = mpsc::channel::<(Call, Vec<u8>)>();
        let deliver = move || {
            let _ = queue.into_iter().try_for_each(|(call, message)| {
                group.with_peer((Direction::To, to), call, Waiter::Aside, |level, wait| level.send(&message, wait))
            });
        };
        let thread = std::thread::Builder::new().name("courier".into()).spawn(deliver).or_system("start a thread")?;
        Ok(Self { messages, thread })
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        for (courier, &peer) in lock(&self.couriers).drain(..).zip(&self.group.members) {
            let Some(Courier { messages, thread }) = courier else { continue };
            drop(messages);
            let _listed = self.owner.list(&self.group.world.health, Waiting::for_rank(peer));
            let _ = thread.join();
        }
    }
}
