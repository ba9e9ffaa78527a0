# frozen_string_literal: true

module OncevmRunner
  # Runs cells in the top-level binding, one after another, until the VM ends.
  # Not a class, which a program would find among Object's subclasses.
  module Cells
    extend self

    JOB = File.dirname(RESULT)

    def serve(runner)
      prepare(runner)
      pid = Process.pid
      MAIN.define_singleton_method(:display) { |data, mime = "text/plain"| Cells.show(data, mime) }
      loop do
        exit_code = run
        exit!(exit_code) unless Process.pid == pid
        @turn.synchronize do
          @is_open = false
          note(exit_code)
        end
        @next_cell.sysread(1)
      end
    end

    def show(value, mime)
      unless mime.length <= 100 && mime.match?(%r{\A[a-z\d][\w.+-]*/[a-z\d][\w.+-]*\z}i)
        raise ArgumentError, "#{mime.inspect} is not a media type such as \"text/html\""
      end

      content = (value.is_a?(String) ? value : value.inspect).b
      @turn.synchronize do
        # Between cells nobody would take it, and a thread would wait for ever.
        next unless @is_open

        @runner.write("#{JOB}/display", "#{mime} #{content.bytesize}\n".b + content)
        note("display")
        @seen.sysread(1)
      end
      nil
    end

    private

    def prepare(runner)
      @runner = runner
      @notes = File.open("#{JOB}/notes", File::WRONLY)
      @seen = File.open("#{JOB}/seen", "rb")
      @next_cell = File.open("#{JOB}/next", "rb")
      @turn = Mutex.new
      @count = 0
    end

    # Returns the exit code.
    def run
      interruptible do
        source = File.read(INPUTS, mode: "rb:BOM|UTF-8")
        deliver(TOPLEVEL_BINDING.eval(source, "<cell #{@count += 1}>", 1))
      end
      0
    rescue SystemExit => e
      e.status & 0xff
    rescue Exception => e
      complain(e)
      1
    end

    def interruptible
      @is_open = true
      Signal.trap("INT", "DEFAULT")
      yield
    ensure
      # Not IGNORE, which a process that a thread starts would inherit.
      Signal.trap("INT") { nil }
    end

    def deliver(value)
      return if nil.equal?(value)

      encoded = as_json(value)
      unless encoded
        text = @runner.as_text(value.inspect)
        show(text, "text/plain")
      end
      @runner.write(RESULT, encoded || Encoder.encode(text))
    end

    def as_json(value)
      catch(:invalid) do
        text = Encoder.encode(value)
        # The host refuses an integer beyond the range of a double.
        return text unless text.match?(/(\A|[\[,:])-?\d{309}/)
      end
      nil
    end

    def complain(error)
      frames = error.backtrace || []
      error.set_backtrace(frames.take_while { |it| !it.start_with?(FOLDER) }) unless error.frozen?
      @runner.hide_frames(error)
      STDERR.write(@runner.describe(error).chomp, "\n") unless STDERR.closed?
      @runner.report_uncaught(error)
    rescue Exception
      # The error's own methods may fail, which must not cost the variables.
      nil
    end

    def note(line)
      [STDOUT, STDERR].each { |stream| stream.flush unless stream.closed? }
      @notes.syswrite("#{line}\n")
    end
  end
end
