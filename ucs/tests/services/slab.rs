use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use proptest::prelude::*;
use proptest::sample::Index;
use ucs::slab::{Key, Slab};

proptest! {
    #![proptest_config(crate::seeded(128))]

    #[test]
    fn behaves_like_a_map_that_never_repeats_a_key(
        steps in prop::collection::vec((0..3, any::<Index>(), any::<u32>()), 0..200),
    ) {
        let (mut slab, mut model) = (Slab::new(), BTreeMap::new());
        let (mut issued, mut most) = (Vec::new(), 0);
        for (action, pick, value) in steps {
            if action == 0 || issued.is_empty() {
                let promised = slab.next_key();
                prop_assert!(!slab.contains(promised));
                prop_assert_eq!(slab.remove(promised), None);
                prop_assert_eq!(slab.insert(value), promised);
                model.insert(promised, value);
                issued.push(promised);
                most = most.max(model.len());
                prop_assert!((promised.index() as usize) < most);
            } else if action == 1 {
                let key = *pick.get(&issued);
                prop_assert_eq!(slab.remove(key), model.remove(&key));
            } else {
                let key = *pick.get(&issued);
                prop_assert_eq!(slab.get(key), model.get(&key));
                let replace = |held: &mut u32| std::mem::replace(held, value);
                prop_assert_eq!(slab.get_mut(key).map(replace), model.get_mut(&key).map(replace));
            }
            prop_assert_eq!((slab.len(), slab.is_empty()), (model.len(), model.is_empty()));
            prop_assert!(slab.iter().eq(model.iter().map(|(key, value)| (*key, value))));
        }
        prop_assert!(slab.iter_mut().eq(model.iter_mut().map(|(key, value)| (*key, value))));
        prop_assert_eq!(issued.iter().collect::<HashSet<_>>().len(), issued.len());
    }

    #[test]
    fn made_up_keys_find_nothing(bits in any::<u64>()) {
        let mut slab = Slab::new();
        let real = slab.insert(());
        for key in [bits, bits << 32, bits >> 31].into_iter().filter_map(Key::from_bits) {
            prop_assert_eq!(Key::from_bits(key.to_bits()), Some(key));
            prop_assert_eq!(slab.contains(key), key == real);
        }
    }
}

#[test]
fn a_key_is_one_nonzero_word() {
    assert_eq!(size_of::<Option<Key>>(), 8);
    assert_eq!(Key::from_bits(0), None);
}

#[test]
fn the_slot_freed_last_is_reused_first() {
    let mut slab = Slab::new();
    let keys = [(); 3].map(|()| slab.insert(()));
    slab.remove(keys[0]);
    slab.remove(keys[2]);
    assert_eq!([(); 3].map(|()| slab.insert(()).index()), [2, 0, 3]);
}

#[test]
fn every_value_is_dropped() {
    let (value, mut slab) = (Rc::new(()), Slab::new());
    let keys = [(); 3].map(|()| slab.insert(value.clone()));
    slab.remove(keys[1]);
    slab.insert(value.clone());
    drop(slab);
    assert_eq!(Rc::strong_count(&value), 1);
}
