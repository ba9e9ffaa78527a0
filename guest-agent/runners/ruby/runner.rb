# frozen_string_literal: true

# The Ruby runner.
#
# The agent starts a real `ruby main.rb`, and RUBYOPT requires this file. It stops the interpreter
# just before the parser reads main.rb, and the snapshot is taken there. When a job arrives, the
# interpreter itself goes on to parse and run the file, so no frame of ours is beneath the program.
#
# No library is loaded but the gems that the job asked for: Ruby's libraries change core classes,
# which cannot be hidden from a program.

# The hooks of a wrapped `load` run before all others, so `start` loads this file once more.
if defined?(OncevmRunner)
  at_exit(&OncevmRunner.method(:after_script))
  return
end

# Takes one job, and reports how it ended. The name is gone before the program starts.
module OncevmRunner
  # The recipe moves them from 3 and 4, so that Ruby's own descriptors get their usual numbers.
  JOB_FD = 8
  READY_FD = 9
  INPUTS = "/run/oncevm/job/inputs"
  RESULT = "/run/oncevm/job/result"
  ERROR = "/run/oncevm/job/error"
  LONGEST_REPORT = 16_000
  MAIN = TOPLEVEL_BINDING.receiver
  SCRIPT = File.expand_path($PROGRAM_NAME)

  # Reads JSON that the host has already checked.
  module Decoder
    TOKEN = /[\[\]{}]|"(?:[^"\\]++|\\.)*+"|[-+.\w]++/
    ESCAPE = /\\u(d[89ab]\h\h)\\u(d[c-f]\h\h)|\\u(\h{4})|\\(.)/i
    ESCAPES = { "b" => "\b", "f" => "\f", "n" => "\n", "r" => "\r", "t" => "\t" }.freeze
    WORDS = { "true" => true, "false" => false, "null" => nil }.freeze

    class << self
      def decode(text)
        open = [[]]
        text.force_encoding(Encoding::UTF_8).scan(TOKEN) do |token|
          case token
          when "[", "{" then open << []
          when "]" then open[-2] << open.pop
          when "}" then open[-2] << open.pop.each_slice(2).to_h
          else open.last << scalar(token)
          end
        end
        open.first.first
      end

      def scalar(token)
        return unescape(token[1..-2]) if token.start_with?('"')

        WORDS.fetch(token) { token.match?(/[.eE]/) ? token.to_f : token.to_i }
      end

      def unescape(text)
        return text unless text.include?("\\")

        text.gsub(ESCAPE) do
          high, low, unit, letter = Regexp.last_match.captures
          next ESCAPES.fetch(letter, letter) if letter

          code = unit&.hex || (0x10000 + ((high.hex - 0xd800) << 10) + low.hex - 0xdc00)
          [code.between?(0xd800, 0xdfff) ? 0xfffd : code].pack("U")
        end
      end
    end
  end

  # Writes JSON. It throws :invalid, with a reason, for a value that has no such form.
  module Encoder
    DEEPEST = 128
    ESCAPED = /["\\\x00-\x1f]/
    ESCAPES = [*0..0x1f, 0x22, 0x5c].to_h { |code| [code.chr, format("\\u%04x", code)] }
                                    .merge('"' => '\"', "\\" => "\\\\", "\n" => '\n').freeze

    class << self
      def encode(value, depth = 0)
        case value
        when nil then "null"
        when true, false, Integer then value.to_s
        when Float then value.finite? ? value.to_s : refuse(value)
        when String, Symbol then quote(value.to_s)
        when Array, Hash then container(value, depth + 1)
        else custom(value)
        end
      end

      def container(items, depth)
        throw :invalid, "it has a cycle, or is more than #{DEEPEST} deep" if depth > DEEPEST
        return "[#{items.map { |item| encode(item, depth) }.join(",")}]" if items.is_a?(Array)

        "{#{items.map { |name, item| "#{key(name)}:#{encode(item, depth)}" }.join(",")}}"
      end

      def key(name)
        case name
        when String, Symbol, Integer, Float, true, false then quote(name.to_s)
        else refuse("a key of class #{class_of(name)}")
        end
      end

      def quote(text)
        is_bytes = [Encoding::BINARY, Encoding::US_ASCII].include?(text.encoding)
        text = is_bytes ? text.dup.force_encoding("UTF-8") : text.encode("UTF-8")
        raise EncodingError unless text.valid_encoding?

        "\"#{text.gsub(ESCAPED, ESCAPES)}\""
      rescue EncodingError
        refuse("a string of invalid text")
      end

      # The json library gives every object a `to_json` that only quotes its `to_s`.
      def custom(value)
        kind = class_of(value)
        has_own = kind.method_defined?(:to_json) &&
                  !Object.ancestors.include?(kind.instance_method(:to_json).owner)
        has_own ? value.to_json.to_s : refuse("an object of class #{kind}")
      end

      def class_of(value) = Kernel.instance_method(:class).bind_call(value)

      def refuse(what) = throw(:invalid, "#{what} has no JSON form")
    end
  end

  # Work before the snapshot that saves every run some.
  module WarmUp
    LIBRARIES = %w[
      json set time date securerandom digest bigdecimal base64 csv stringio strscan ostruct pp
      prettyprint forwardable fileutils tempfile tmpdir timeout delegate singleton benchmark uri
      random/formatter
    ].freeze

    class << self
      def run
        LIBRARIES.each { |name| cache(name) }
        exercise
        leave_spare_memory
      end

      # Fills the kernel's caches of names and pages, without loading anything.
      def cache(library)
        files = $LOAD_PATH.flat_map do |folder|
          Dir.glob("#{library}{,_core,/**/*}.{rb,so}", base: folder)
        end
        files.each do |file|
          _, path = $LOAD_PATH.resolve_feature_path(file.sub(/\.\w+\z/, ""))
          File.binread(File.realpath(path)) if path
        end
        Gem::Specification.stubs_for(library).each(&:to_spec)
      end

      def exercise
        Encoder.encode(Decoder.decode(+'{"job": ["warm\n", 1.5, 2, null, true]}'))
        QuickExit.flush_files
        # The first call seeds the default generator from the kernel.
        Random.srand
      end

      def leave_spare_memory
        blocks = Array.new(64) { "." * 60_000 }
        # malloc gives memory back only when nothing after it is in use.
        @anchor = blocks.pop
        blocks.each(&:clear)
        # Objects that survive three collections are left alone by the minor ones.
        4.times { GC.start }
      end
    end
  end

  # The job's gems, required before the snapshot.
  module Gems
    LONGEST_SECONDS = 300

    class << self
      def preload(names)
        @environment = ENV.to_h
        @variables = names.flat_map do |name|
          variables = trial(name)
          require name if variables
          variables || []
        rescue Exception
          # The program's own `require` will report it.
          []
        end.uniq
      end

      # Whether requiring them would have gone the same way for this job.
      def suit?(env)
        return true if @variables.nil? || @variables.empty?
        return false if env && @variables.any? { |name| env[name] != @environment[name] }

        # A program may set a variable before its `require`.
        source = File.binread(SCRIPT)
        !source.include?("ENV") || @variables.none? { |name| source.include?(name.b) }
      end

      # Requires it in a child first, since that can crash, hang or print.
      def trial(name)
        reader, writer = IO.pipe
        child = fork do
          writer.write(Encoder.encode(observe(name)))
        ensure
          exit!(0)
        end
        writer.close
        Process.kill(:KILL, child) unless reader.wait_readable(LONGEST_SECONDS)
        Decoder.decode(reader.read).tap { Process.wait(child) }
      ensure
        reader.close
      end

      # Returns the variables that it reads, or nil if a program could tell that it came early.
      def observe(name)
        STDIN.reopen(File::NULL)
        STDOUT.reopen(log = "#{File.dirname(RESULT)}/trial", "w")
        STDERR.reopen(STDOUT)
        File.unlink(log)
        variables = []
        %i[[] fetch key? include? has_key?].each do |method|
          real = ENV.method(method)
          ENV.define_singleton_method(method) do |key, *rest, &block|
            real.call((variables << key.to_s).last, *rest, &block)
          end
        end
        before = state
        require name
        variables.uniq if state == before && STDOUT.flush.stat.zero? && memory_to_spare?
      end

      # A generator of its own would give every clone the same numbers.
      def state
        GC.start
        [Thread.list, ENV.to_h, Dir.pwd, $stdout, $stderr, ObjectSpace.each_object(Random).count]
      end

      def memory_to_spare?
        sizes = File.read("/proc/meminfo").scan(/^(\w+):\s+(\d+)/).to_h
        sizes["MemAvailable"].to_i > sizes["MemTotal"].to_i / 2
      end
    end
  end

  # Skips taking the interpreter apart, which unmaps its heap page by page, if no one could tell.
  module QuickExit
    EXIT = Process.method(:exit!)

    class << self
      attr_writer :status

      # Finalizers run after exit hooks, error messages and the end of threads, the oldest last.
      def install
        ObjectSpace.define_finalizer(@keeper = Object.new, proc { attempt })
      end

      def attempt
        EXIT.call(@status) if @status && !foreign_code? && flush_files
      rescue Exception
        # The interpreter meets the same trouble, and reports it in its own way.
        nil
      end

      # Such code may have C streams to flush, or hooks of its own.
      def foreign_code?
        $LOADED_FEATURES.any? do |path|
          path.end_with?(".so") && (path.end_with?("/fiddle.so") || path.include?("/gems/"))
        end
      end

      # Returns false if closing a stream could do more than this.
      def flush_files
        ObjectSpace.each_object(IO) do |io|
          next if io.closed? || io.equal?(STDIN)
          return false if io.pid || !(io.instance_of?(IO) || io.instance_of?(File))

          io.flush
        end
        true
      end
    end
  end

  class << self
    def start
      @warm = ENV.delete("ONCEVM_RUNNER") == "warm"
      @imports = ENV.delete("ONCEVM_IMPORT")&.split
      @pid = Process.pid
      STDOUT.sync = true
      restore_environment
      load(__FILE__, true)
      # Registered first, so it runs after the program's own hooks.
      at_exit { after_hooks($!) }
      QuickExit.install
      begin_job(receive_job) unless @warm
      before_parsing { |script| @warm ? await_job(script) : forget_file }
    end

    # The shell of the recipe's command adds PWD, and shuffles the rest.
    def restore_environment
      variables = ENV.to_h.except("PWD", "RUBYOPT")
      @rubyopt = ENV.fetch("RUBYOPT")
      ENV.clear.update(variables.sort.to_h)
    end

    # Ruby sets the script's encoding after the last `-r`, and right before it parses.
    def before_parsing
      script = ObjectSpace.each_object(File).find { |io| !io.closed? && io.path == $PROGRAM_NAME }
      script&.define_singleton_method(:set_encoding) do |*encodings|
        singleton_class.remove_method(:set_encoding)
        yield self
        set_encoding(*encodings)
      end
    end

    def forget_file
      $LOADED_FEATURES.delete(__FILE__)
    end

    def await_job(script)
      forget_file
      # After that change, the next `require` indexes all loaded files again.
      require "rubygems"
      File.truncate(SCRIPT, 0)
      script.rewind
      begin_job(receive_job { warm_up })
      start_cold unless Gems.suit?(@job["env"])
      read_shebang(script)
    end

    def warm_up
      Gems.preload(@imports) if @imports
      WarmUp.run
    end

    def receive_job
      input = IO.for_fd(JOB_FD, "rb")
      ready = IO.for_fd(READY_FD, "wb")
      yield if block_given?
      ready.syswrite(".")
      ready.close
      line = input.sysread(32_768)
      line << input.sysread(32_768) until line.end_with?("\n")
      input.close
      Decoder.decode(line)
    end

    def begin_job(job)
      @job = job
      ARGV.concat(job["args"].each(&:freeze)) if @warm
      ENV.clear.update(job["env"]) if job["env"]
      Random.srand(job["seed"][0, 32].hex) if @warm
      @entrypoint = job["entrypoint"]
      # Decoded now, before the program can change the core classes.
      @inputs = Decoder.decode(File.binread(INPUTS)) if @entrypoint
    end

    # Ruby took the options of a `#!` line from the placeholder. Only `-w` can be made up for.
    def read_shebang(script)
      return if script.eof?

      start = script.readpartial(1024)
      script.ungetbyte(start)
      return unless start.start_with?("#!")

      script.lineno = 1
      case start
      when /\A#!(?:(?! -).)*ruby -w\n/ then $VERBOSE = Warning[:deprecated] = true
      when /\A#!(?!.*ruby)/, /\A#!.*(?:ruby.* -|\r$)/ then start_cold
      end
    end

    def start_cold
      File.write(path = "#{File.dirname(RESULT)}/description", "#{Encoder.encode(@job)}\n")
      job = File.open(path)
      File.unlink(path)
      variables = { "ONCEVM_RUNNER" => "cold", "RUBYOPT" => @rubyopt }
      streams = { JOB_FD => job, READY_FD => [File::NULL, "w"] }
      exec(variables, [RbConfig.ruby, "ruby"], $PROGRAM_NAME, *ARGV, streams)
    end

    def after_script
      return @uncaught = $! if $!
      return unless @entrypoint && Process.pid == @pid

      handler = find_handler
      fail_with("MissingHandler", "main.rb has no method named #{@entrypoint}") unless handler
      write_result(handler.call(@inputs))
    rescue Exception => e
      hide_frames(e)
      raise @uncaught = e
    end

    # A method of Kernel, such as `test` or `open`, is not the program's.
    def find_handler
      handler = Kernel.instance_method(:method).bind_call(MAIN, @entrypoint)
      handler unless [Kernel, BasicObject].include?(handler.owner)
    rescue NameError
      nil
    end

    def write_result(value)
      problem = catch(:invalid) { return write(RESULT, Encoder.encode(value)) }
      fail_with("InvalidResult", "the result is not JSON: #{problem}")
    end

    def hide_frames(error)
      seen = {}.compare_by_identity
      while error && !seen.key?(error)
        seen[error] = true
        frames = error.backtrace&.grep_v(/\A#{__FILE__}:/o)
        error.set_backtrace(frames) if frames && !error.frozen?
        error = error.cause
      end
    end

    def fail_with(type, message)
      STDERR.write("#{type}: #{message}\n") unless STDERR.closed?
      report(type, message, "")
      raise SystemExit, 1
    end

    # `last` is what the script raised, unless a hook has raised something since.
    def after_hooks(last)
      QuickExit.status = exit_status(last) if last.equal?(@uncaught)
      error = [last, @uncaught].find { |it| it && !it.is_a?(SystemExit) }
      report_uncaught(error) if error && !(last.is_a?(SystemExit) && last.success?)
    rescue Exception
      # The interpreter prints the program's error, and the program must not see us fail.
      nil
    end

    def exit_status(error)
      case error
      when nil then 0
      when SystemExit then error.status
      when StandardError, ScriptError then 1
      end
    end

    def report_uncaught(error)
      return if error.is_a?(SignalException)

      # `full_message` puts its caller in place of a missing backtrace, as a syntax error's is.
      describe = error.backtrace&.any? ? :full_message : :detailed_message
      report(error.class.to_s, error.message.to_s, error.public_send(describe, highlight: false))
    end

    def report(type, message, traceback)
      fields = { type:, message:, traceback: }
      write(ERROR, Encoder.encode(fields.transform_values { |text| as_report(text) }))
    end

    def as_report(text)
      text = text.dup.force_encoding("UTF-8") if text.encoding == Encoding::BINARY
      text.encode("UTF-8", invalid: :replace, undef: :replace)[0, LONGEST_REPORT]
    end

    def write(path, text)
      File.binwrite(path, text) if Process.pid == @pid
    end
  end

  start
  Object.send(:remove_const, :OncevmRunner)
end
