// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * A program that links libjvm.so and fails on SIGQUIT. Given an argument, it first starts a JVM.
 * It prints a newline when it is ready, and exits when its input ends.
 */
#include <jni.h>
#include <signal.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	JavaVMInitArgs options = { .version = JNI_VERSION_1_8 };
	JavaVM *jvm;
	void *environment;
	char byte;

	if (argc > 1 && JNI_CreateJavaVM(&jvm, &environment, &options) != JNI_OK)
		return 1;
	signal(SIGQUIT, _exit);
	if (write(1, "\n", 1) != 1 || read(0, &byte, 1) != 0)
		return 1;
	return argc > 1 ? (*jvm)->DestroyJavaVM(jvm) : 0;
}
