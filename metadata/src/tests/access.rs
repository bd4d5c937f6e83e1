//! Users and ACLs.

use rand::prelude::*;

use super::*;
use crate::access::AclOperation::*;
use crate::access::*;

fn verifier(mechanism: Mechanism) -> Verifier {
    let secret = || b"hunter2".to_vec();
    Verifier {
        mechanism: mechanism as i32,
        iterations: 4096,
        salt: secret(),
        stored_key: secret(),
        server_key: secret(),
    }
}

fn add_user(name: &str) -> Request {
    let (verifiers, pepper) = (Mechanism::ALL.map(verifier).into(), Pepper { bytes: b"hunter2".to_vec() });
    AccessChange::User(UserChange {
        name: name.into(),
        exists: Some(false),
        verifiers,
        pepper,
        ..UserChange::default()
    })
    .into()
}

fn acl(user: &str, name: &str, operation: AclOperation) -> Acl {
    let (user, name, host) = (user.into(), name.into(), ANY.into());
    Acl {
        user,
        kind: ResourceType::Topic as i32,
        name,
        is_prefixed: false,
        operation: operation as i32,
        denies: false,
        host,
    }
}

fn add(acls: &[Acl]) -> Request {
    AccessChange::AddAcls(Acls { acls: acls.to_vec() }).into()
}

fn principal(state: &State, name: &str) -> Principal {
    Principal::from_stored(state.access().user(name).map(Login::of), "10.1.2.3")
}

#[test]
fn the_authorizer_agrees_with_a_scan_of_every_acl() {
    for seed in 0..40 {
        let (mut rng, mut log) = (StdRng::seed_from_u64(seed), Log::with_topic());
        let word = |rng: &mut StdRng| {
            String::from_iter((0..rng.random_range(1..4)).map(|_| *['a', 'b', 'é', 'ê', '*'].choose(rng).unwrap()))
        };
        log.run(add_user("ann"));
        let acls = Vec::from_iter((0..30).map(|_| Acl {
            is_prefixed: rng.random(),
            denies: rng.random_bool(0.15),
            host: ["*", "*", "10.1.2.3", "10.0.0.0/8", "10.9.0.0/16", "::1"].choose(&mut rng).unwrap().to_string(),
            ..acl(
                ["ann", "bob", "*"].choose(&mut rng).unwrap(),
                &word(&mut rng),
                *[All, Read, Write, Describe].choose(&mut rng).unwrap(),
            )
        }));
        log.run(add(&acls));
        log.run(AccessChange::RemoveAcls(Acls { acls: acls[..10].to_vec() }).into());
        assert_eq!(State::try_from(Checkpoint::from(&log.state)).unwrap(), log.state);
        let authorizer = principal(&log.state, "ann").authorizer(&log.state);
        for _ in 0..200 {
            let (name, operation) = (word(&mut rng), *[Read, Write, Describe, Alter].choose(&mut rng).unwrap());
            let applicable = Vec::from_iter(acls.iter().filter(|acl| {
                !acls[..10].contains(acl)
                    && acl.user != "bob"
                    && !["10.9.0.0/16", "::1"].contains(&&*acl.host)
                    && if acl.is_prefixed { name.starts_with(&acl.name) } else { acl.name == name || acl.name == "*" }
                    && ([All, operation].contains(&acl.operation()) || (operation == Describe && !acl.denies))
            }));
            let is_allowed = !applicable.is_empty() && applicable.iter().all(|acl| !acl.denies);
            assert_eq!(
                authorizer.may(operation, Resource::Topic(&name)),
                is_allowed,
                "{operation:?} {name} {applicable:?}"
            );
            assert!(!authorizer.may(operation, Resource::Group(&name)));
            assert!(!is_allowed || authorizer.may_on_some(operation, ResourceType::Topic));
        }
    }
}

#[test]
fn a_login_ends_with_its_user_and_a_namesake_inherits_nothing() {
    let mut log = Log::with_topic();
    log.run(add_user("ann"));
    log.run(add(&[acl("ann", "own", Read), acl(ANY, "public", Read)]));
    let may_read = |principal: &Principal, state: &State| {
        ["own", "public"].map(|topic| principal.authorizer(state).may(Read, Resource::Topic(topic)))
    };
    let first = principal(&log.state, "ann");
    assert_eq!(may_read(&first, &log.state), [true, true]);
    assert_eq!(log.run(add_user("ann")).refusal(), Some(Refusal::UserExists));
    log.run(AccessChange::DeleteUser("ann".into()).into());
    log.run(add_user("ann"));
    assert_eq!(may_read(&first, &log.state), [false, false]);
    assert_eq!(may_read(&principal(&log.state, "ann"), &log.state), [false, true]);
}

#[test]
fn no_way_of_printing_a_state_shows_a_secret() {
    let mut log = Log::with_topic();
    log.run(add_user("ann"));
    let shown = format!("{:?} {:?}", log.state, Checkpoint::from(&log.state));
    assert!(shown.contains("ann") && !shown.contains("104, 117, 110"), "{shown}");
}
