//! The queue under races, and routing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::Token;

#[derive(Debug, Default)]
struct Job {
    id: RequestId,
    session: Option<SessionId>,
}

impl Queued for Job {
    fn set_id(&mut self, id: RequestId) {
        self.id = id;
    }

    fn session(&self) -> Option<&SessionId> {
        self.session.as_ref()
    }
}

fn session(name: &str) -> SessionId {
    SessionId(name.into())
}

fn ids(jobs: &[Job]) -> Vec<u64> {
    jobs.iter().map(|job| job.id.0).collect()
}

#[test]
fn a_killed_session_loses_its_queued_requests_but_not_later_ones() {
    let queue = RequestQueue::new(3);
    let push = |name| queue.push(Job { session: Some(session(name)), ..Job::default() }).map_err(|(error, _)| error);
    assert_eq!(["a", "b", "a", "c"].map(|name| push(name).err()), [None, None, None, Some(QueueError::Full)]);
    queue.kill(Kill::Session(session("a"))).unwrap();
    push("a").unwrap();

    let popped = queue.pop(1, false);
    assert_eq!((ids(&popped.cancelled), ids(&popped.requests)), (vec![0, 2], vec![1]));
    assert_eq!((popped.kills, popped.closed), (vec![Kill::Session(session("a"))], false));

    queue.close();
    assert_eq!(
        (push("d"), queue.kill(Kill::Request(RequestId(3)))),
        (Err(QueueError::Closed), Err(QueueError::Closed))
    );
    let popped = queue.pop(9, true);
    assert_eq!((ids(&popped.cancelled), ids(&popped.requests), popped.closed), (vec![3], vec![], true));
}

#[test]
fn a_blocking_pop_wakes_for_each_kind_of_news() {
    let news: [fn(&RequestQueue<Job>); 4] = [
        |queue| _ = queue.push(Job::default()),
        |queue| _ = queue.kill(Kill::Request(RequestId(7))),
        RequestQueue::notify,
        RequestQueue::close,
    ];
    for tell in news {
        let (queue, told) = (RequestQueue::new(1), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(10));
                told.store(true, Ordering::SeqCst);
                tell(&queue);
            });
            queue.pop(1, true);
            assert!(told.load(Ordering::SeqCst));
        });
    }
}

#[test]
fn under_races_each_request_comes_out_once_and_no_kill_is_lost() {
    let queue = RequestQueue::new(16);
    let produce = |seed| {
        let (mut random, mut pushed) = (StdRng::seed_from_u64(seed), Vec::new());
        while pushed.len() < 2000 {
            match queue.push(Job::default()) {
                Ok(id) => pushed.push((id.0, random.random_bool(0.4) && queue.kill(Kill::Request(id)).is_ok())),
                Err(_) => thread::yield_now(),
            }
        }
        assert!(pushed.is_sorted());
        pushed
    };
    // For each request: whether it was ended, which a kill after its pop must do too.
    let consume = || {
        let (mut ended, mut last) = (std::collections::BTreeMap::new(), None);
        loop {
            let Popped { kills, cancelled, requests, closed } = queue.pop(3, true);
            cancelled.iter().for_each(|job| assert_eq!(ended.insert(job.id.0, true), None));
            for kill in kills {
                let Kill::Request(id) = kill else { unreachable!() };
                assert!(ended.insert(id.0, true).is_some(), "a kill overtook its request, which would then run");
            }
            for job in requests {
                assert!(ended.insert(job.id.0, false).is_none() && last.replace(job.id) < Some(job.id));
            }
            if closed {
                return ended;
            }
        }
    };
    let (mut pushed, ended) = thread::scope(|scope| {
        let consumer = scope.spawn(consume);
        let producers = [0, 1, 2].map(|seed| scope.spawn(move || produce(seed)));
        let pushed = producers.map(|producer| producer.join().unwrap()).concat();
        queue.close();
        (pushed, consumer.join().unwrap())
    });
    pushed.sort_unstable();
    assert!(pushed.iter().map(|(id, _)| id).eq(ended.keys()));
    assert!(pushed.iter().all(|(id, killed)| !killed || ended[id]));
}

fn router(replicas: usize, max_sessions: usize) -> Router {
    let mut router = Router::new(replicas, Duration::from_secs(60), max_sessions);
    (0..replicas).for_each(|replica| router.set_cache_size(replica, 1 << 16));
    router
}

fn route(token: u32, salt: &str, name: Option<&str>) -> Route {
    Route::new(&[Token(token); 1024], salt, name.map(session))
}

#[test]
fn a_prompt_follows_its_prefix_until_that_replica_is_too_busy() {
    let mut router = router(2, 9);
    let mut send = |token, salt| router.claim(&route(token, salt, None), |_| true).replica;
    assert_eq!([send(1, ""), send(2, ""), send(2, ""), send(2, "salted")], [0, 1, 1, 0]);
    // 1,024 tokens are worth four requests.
    assert_eq!([(); 5].map(|()| send(2, "")), [1, 1, 1, 1, 0]);
    assert_eq!(router.claim(&route(1, "", None), |replica| replica == 1).replica, 1, "a full queue was chosen");
}

#[test]
fn a_session_keeps_its_replica_until_it_has_been_idle_too_long_or_there_are_too_many() {
    let (mut router, start) = (router(2, 2), Instant::now());
    let at = |seconds| start + Duration::from_secs(seconds);
    let claims = [1, 2, 3].map(|token| router.claim(&route(token, "", Some("a")), |_| true));
    assert!(claims.iter().all(|claim| claim.replica == 0));
    assert_eq!(router.pop_expired(at(100)), None, "a session with open requests expired");
    claims.iter().for_each(|claim| router.release(claim, at(100)));
    assert_eq!([router.pop_expired(at(159)), router.pop_expired(at(160))], [None, Some((session("a"), 0))]);

    for name in ["b", "c", "b", "d"] {
        let claim = router.claim(&route(1, "", Some(name)), |_| true);
        router.release(&claim, at(200));
    }
    assert_eq!([router.pop_expired(at(200)), router.pop_expired(at(200))], [Some((session("c"), 0)), None]);
}

#[test]
fn a_request_of_a_killed_session_does_not_count_in_a_new_one_of_that_name() {
    let (mut router, now) = (router(1, 0), Instant::now());
    let old = router.claim(&route(1, "", Some("a")), |_| true);
    assert_eq!(router.forget(&session("a")), Some(0));
    router.claim(&route(1, "", Some("a")), |_| true);
    router.release(&old, now);
    assert_eq!(router.pop_expired(now), None);
}
