// SPDX-License-Identifier: GPL-2.0

//! Cookies, and the versions of files that they stand for.

use crate::abi::{Cookie, Loss, Task, User};
use crate::channel::cookie_cache::CacheWriter;
use crate::control::files::cookies::line;
use crate::sys::file::{scratch_file, Version};
use crate::sys::work::Disposer;
use crate::worker::cookies::Cookies;
use crate::worker::quota::{Quota, Refusal};
use kernel::prelude::*;

#[kunit_tests(oprofile_cookies)]
mod tests {
    use super::*;

    #[test]
    fn each_version_has_its_own_and_none_is_reused() -> Result {
        let mut cookies = Cookies::new(2, Disposer::new(c"test")?)?;
        let (file, first) = scratch_file(c"a")?;
        let [mut second, mut third] = [first; 2];
        second.version.counter += 2;
        third.version.counter += 4;
        assert_eq!(cookies.of(&file, first, |_, _| Ok(())), Ok(Cookie(16)));
        assert_eq!(cookies.of(&file, second, |_, _| Ok(())), Ok(Cookie(17)));
        assert_eq!(
            cookies.of(&file, third, |_, _| Ok(())),
            Err(Loss::CookiesFull)
        );
        assert!(cookies.release(Cookie(16)).is_some() && cookies.get(Cookie(16)).is_none());
        assert_eq!(cookies.of(&file, third, |_, _| Ok(())), Ok(Cookie(18)));
        assert_eq!(
            cookies.of(&file, first, |_, _| Err(Loss::Invalid)),
            Ok(Cookie(16))
        );
        Ok(())
    }

    #[test]
    fn one_that_the_reader_cannot_be_told_of_is_not_made() -> Result {
        let mut cookies = Cookies::new(2, Disposer::new(c"test")?)?;
        let (file, id) = scratch_file(c"a")?;
        assert_eq!(
            cookies.of(&file, id, |_, _| Err(Loss::BufferFull)),
            Err(Loss::BufferFull)
        );
        assert!(
            cookies.cache().get(&id.words()).is_none() && cookies.first_from(Cookie(0)).is_none()
        );
        Ok(())
    }

    #[test]
    fn the_listing_escapes_paths() -> Result {
        let mut cookies = Cookies::new(1, Disposer::new(c"test")?)?;
        let (file, id) = scratch_file(c"a b\n\\")?;
        assert_eq!(cookies.of(&file, id, |_, _| Ok(())), Ok(Cookie(16)));
        let line = line(Cookie(16), cookies.get(Cookie(16)).ok_or(ENOENT)?)?;
        assert_eq!(line, *b"16 /a\\040b\\012\\134\\040(deleted)\n");
        Ok(())
    }

    #[test]
    fn a_process_and_then_its_user_run_out_and_others_do_not() -> Result {
        const SECOND: u64 = 1_000_000_000;
        let mut quota = Quota::new()?;
        let task = |pid, uid| Task {
            pid,
            user: User { uid, gid: 0 },
            ..Task::default()
        };
        let mut count = |task: Task, now| (0..).find(|_| quota.take(&task, now).is_err());
        assert_eq!(count(task(1, 1000), SECOND), Some(4096));
        assert_eq!(count(task(1, 1000), 2 * SECOND), Some(10));
        let all: Option<u32> = (2..20).map(|pid| count(task(pid, 1000), 2 * SECOND)).sum();
        assert_eq!(all, Some(32_768 + 200 - 4096 - 10));
        assert_eq!(count(task(20, 1001), 2 * SECOND), Some(4096));
        let refusals = [(); 2].map(|()| quota.take(&task(21, 1000), 2 * SECOND));
        assert_eq!(
            refusals,
            [true, false].map(|is_first| Err(Refusal { is_first }))
        );
        Ok(())
    }

    #[test]
    fn a_full_set_forgets_its_oldest() -> Result {
        let mut writer = CacheWriter::<1>::new(4)?;
        (1..=5).for_each(|cookie| writer.insert(&[cookie.into()], Cookie(cookie)));
        let found = [0, 1, 2, 5].map(|key| writer.cache().get(&[key]));
        assert_eq!(found, [None, None, Some(Cookie(2)), Some(Cookie(5))]);
        Ok(())
    }

    #[test]
    fn contents_outlast_a_deletion_but_not_a_write() {
        let old = Version {
            size: 9,
            counter: 1,
            links: 1,
            ..Version::default()
        };
        let touched = Version {
            counter: 3,
            changed: 1,
            ..old
        };
        let deleted = Version {
            links: 0,
            ..touched
        };
        assert!(old.same_contents(&old) && old.same_contents(&deleted));
        // A write whose time was set back.
        assert!(!old.same_contents(&touched));
        assert!(!old.same_contents(&Version {
            modified_nanoseconds: 1,
            ..deleted
        }));

        let fresh = Version { fresh: 1, ..old };
        assert!(fresh.same_contents(&old) && !fresh.same_contents(&deleted));
        let uncounted = Version {
            counter: 0,
            ..fresh
        };
        assert!(!uncounted.same_contents(&uncounted));
    }
}
