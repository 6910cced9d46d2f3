# SPDX-License-Identifier: MIT OR Apache-2.0
# shellcheck shell=bash
#
# A test harness for the tests that are shell scripts. It prints what Rust's harness prints, so
# that `run-tests` counts these tests with the others.

# shellcheck source=tools/testing/setup/common.sh
. "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/setup/common.sh"

# If the script is given a word, only the tests that have it in their names run.
filter=${1-}

# run_tests FUNCTION...: runs each function in an empty folder under build/, with `set -e`. The
# commands and output of a test are shown only if it fails.
run_tests() {
	local name dir status passed=0 failed=0 verdict=ok
	for name in "$@"; do
		[[ $name = *"$filter"* ]] || continue
		dir=$CHECKOUT/build/script-tests/$name
		rm -rf "$dir" && mkdir -p "$dir"
		# This is not `if ( ... )`, because a condition switches `set -e` off inside the test.
		set +e
		(
			BASH_XTRACEFD=8
			set -ex
			cd "$dir"
			"$name"
		) >"$dir.log" 2>&1 8>&1
		status=$?
		set -e
		if [ $status = 0 ]; then
			echo "test $name ... ok"
			passed=$((passed + 1))
		else
			echo "test $name ... FAILED"
			cat "$dir.log"
			failed=$((failed + 1)) verdict=FAILED
		fi
	done
	echo "test result: $verdict. $passed passed; $failed failed; 0 ignored"
	[ $failed = 0 ]
}
