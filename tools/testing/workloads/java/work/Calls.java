// SPDX-License-Identifier: MIT OR Apache-2.0
package work;

/** Does nothing but call small methods, which is where a frame pointer costs most. */
public class Calls {
    static int fibonacci(int n) {
        return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
    }

    public static void main(String[] arguments) {
        System.out.println(fibonacci(42));
    }
}
