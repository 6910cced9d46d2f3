# SPDX-License-Identifier: MIT OR Apache-2.0
x86_64 += toy-jit shared-jit hot.js chain.js classes

$(OUT)/%.js: %.js
	cp $< $@

# The sources go beside the classes, for `oxprof annotate`.
$(OUT)/classes: $(wildcard java/work/*.java)
	javac -d $@ $^
	cp $^ $@/work
	touch $@
